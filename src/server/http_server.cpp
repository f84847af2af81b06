// Boost 1.74 uses <utility> without including it.
#include <utility>

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <sstream>
#include <thread>

#include "server/http.h"

namespace outrider {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = asio::basic_stream_socket<Tcp, Strand>;
using Clock = std::chrono::steady_clock;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Strand>;

constexpr int kIoThreads = 3;
constexpr std::uint32_t kMaxHeaderBytes = 60 << 10;
constexpr std::size_t kMaxUnsentBytes = 4 << 20;
constexpr std::size_t kReadBytes = 64 << 10;
constexpr std::size_t kMaxUnparsedBytes = 4 * kReadBytes;  // Beast sets no limit on a chunk's header or the trailer.
constexpr std::chrono::seconds kPartingTime{2};  // for a client that is being sent away to take its last response

class Connection;

// What a listener shares with its connections, which may end on any thread.
struct Site {
  const ServerOptions options;
  HttpHandler& handler;
  std::mutex mutex;
  std::condition_variable changed;
  std::list<std::weak_ptr<Connection>> connections;
  bool listening = true;
  ByteBudget bodies{options.max_in_flight_bytes};
  ByteBudget unsent{options.max_in_flight_bytes};
};

// A place in Site::connections.
class Seat {
 public:
  explicit Seat(Site& site) : site_(site) {
    const std::scoped_lock lock(site.mutex);
    over_limit_ = std::cmp_greater_equal(site.connections.size(), site.options.max_connections);
    place_ = site.connections.emplace(site.connections.end());
  }
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;
  ~Seat() {
    const std::scoped_lock lock(site_.mutex);
    site_.connections.erase(place_);
    site_.changed.notify_all();
  }

  void take(std::weak_ptr<Connection> connection) {
    const std::scoped_lock lock(site_.mutex);
    *place_ = std::move(connection);
  }
  [[nodiscard]] bool over_limit() const { return over_limit_; }

 private:
  Site& site_;
  std::list<std::weak_ptr<Connection>>::iterator place_;
  bool over_limit_ = false;
};

class Connection final : public Exchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Site& site, Socket socket) : seat_(site), site_(site), socket_(std::move(socket)) {}

  void start() {
    seat_.take(weak_from_this());
    post([this] {
      ErrorCode ignored;
      socket_.set_option(Tcp::no_delay(true), ignored);
      peer_ = socket_.remote_endpoint(ignored).address().to_string();
      if (seat_.over_limit()) patience_ = kPartingTime;
      read_head();
    });
  }

  void close_when_idle() {
    keep_alive_ = false;
    draining_ = true;
    if (phase_ == Phase::Reading) close();
  }

  void close_soon() {
    patience_ = kPartingTime;
    if (const auto watcher = watcher_.lock()) watcher->on_shutdown();
    if (phase_ == Phase::Answering && !streaming_) return close();
    set_deadline();
  }

  void post(std::function<void()> task) override {
    asio::post(strand_, [self = shared_from_this(), task = std::move(task)] { task(); });
  }
  void read_body(BodyTask task) override {
    phase_ = Phase::Reading;
    parser_->eager(true);
    set_deadline();
    auto body = std::make_shared<HttpBody>(site_.bodies);
    if (!make_room(*body)) return;
    if (beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
      flush();
    }
    read_more(std::move(body), std::move(task));
  }

  [[nodiscard]] bool is_open() const override { return open_; }
  void watch(std::weak_ptr<ExchangeWatcher> watcher) override { watcher_ = std::move(watcher); }
  void add_headers(const HttpHeaders& headers) override {
    for (const auto& [name, value] : headers) head_.set(name, value);
  }

  void send(HttpResponse response) override {
    add_headers(response.headers);
    head_.result(response.status);
    head_.set(http::field::content_type, response.content_type);
    head_.content_length(response.body.size());
    queue_head();
    if (!head_only_) queued_ += response.body;
    complete();
  }

  void stream(std::string_view events) override {
    if (queued_.size() > kMaxUnsentBytes) return close();
    if (events.empty()) return;
    queue_events(events);
    flush();
    await_silence();
  }

  void end_stream(std::string_view events) override {
    queue_events(events);
    if (head_.chunked()) queued_ += beast::buffers_to_string(http::make_chunk_last());
    complete();
  }

 private:
  enum class Phase : std::uint8_t { Reading, Answering, Answered };

  void read_head() {
    phase_ = Phase::Reading;
    head_ = {};
    streaming_ = false;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(site_.options.max_body_bytes);
    set_deadline();
    http::async_read_header(socket_, input_, *parser_,
                            [self = shared_from_this()](ErrorCode error, std::size_t) { self->on_head(error); });
  }

  void on_head(ErrorCode error) {
    take_head();
    if (error || !open_) return on_read_error(error);
    if (seat_.over_limit()) {
      const int limit = site_.options.max_connections;
      return refuse({503, fmt::format("all {} connections are in use (--max-connections)", limit)});
    }
    begin_answer();
    keep_alive_ = !draining_ && parser_->get().keep_alive();
    site_.handler.handle(request_, shared_from_this());
  }

  void take_head() {
    const auto& message = parser_->get();
    head_only_ = message.method() == http::verb::head;
    head_.version(message.version());
    const std::string target(message.target());
    const std::size_t mark = target.find('?');
    request_ = {.method = head_only_ ? "GET" : std::string(message.method_string()),
                .path = target.substr(0, mark),
                .query = mark == std::string::npos ? "" : target.substr(mark + 1),
                .peer = peer_};
    if (request_.path.size() > 1 && request_.path.ends_with('/')) request_.path.pop_back();
    for (const auto& field : message) {
      std::string name(field.name_string());
      for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
      request_.headers.emplace(std::move(name), std::string(field.value()));
    }
  }

  // A body of a declared length takes its share before it is read, and a chunked one as it arrives.
  bool make_room(HttpBody& body) {
    if (body.share.resize(parser_->content_length().value_or(parser_->get().body().size()))) return true;
    refuse(too_much_in_flight(site_.options));
    return false;
  }

  void read_more(std::shared_ptr<HttpBody> body, BodyTask task) {
    if (parser_->is_done()) return on_body(std::move(body), std::move(task));
    input_.reserve(kReadBytes);
    http::async_read_some(socket_, input_, *parser_,
                          [self = shared_from_this(), body = std::move(body), task = std::move(task)](
                              ErrorCode error, std::size_t) mutable {
                            if (error || !self->open_) return self->on_read_error(error);
                            if (self->make_room(*body)) self->read_more(std::move(body), std::move(task));
                          });
  }

  void on_body(std::shared_ptr<HttpBody> body, BodyTask task) {
    body->text = std::move(parser_->get().body());
    begin_answer();
    await_hang_up();
    try {
      // The thread gives up the connection last, since a shutdown waits for the connections and not for their threads.
      std::thread([self = shared_from_this(), body = std::move(body), task = std::move(task)]() mutable {
        std::exchange(task, {})(*std::exchange(body, {}), self->hang_up_.get_token());
      }).detach();
    } catch (const std::system_error& error) {
      refuse({503, fmt::format("the server cannot start a thread for this request: {}", error.what())});
    }
  }

  void on_read_error(ErrorCode error) {
    const bool bad_http = error.category() == make_error_code(http::error::bad_method).category() &&
                          error != http::error::end_of_stream && error != http::error::partial_message;
    if (!open_ || !bad_http) return close();
    if (error == http::error::body_limit) {
      const std::size_t limit = site_.options.max_body_bytes;
      return refuse({413, fmt::format("the request body is larger than {} bytes (--max-body-mb)", limit)});
    }
    if (error == http::error::header_limit) {
      return refuse({431, fmt::format("the request's headers are larger than {} bytes", kMaxHeaderBytes)});
    }
    refuse({400, "this is not a plain HTTP request: " + error.message()});
  }

  void refuse(const ApiError& error) {
    std::string().swap(parser_->get().body());
    begin_answer();
    keep_alive_ = false;
    site_.handler.refuse(request_, error, *this);
  }

  void begin_answer() {
    phase_ = Phase::Answering;
    deadline_.expires_at(Clock::time_point::max());
  }

  // Only reading shows that a client has gone. What it sends meanwhile is kept for the next request.
  void await_hang_up() {
    if (input_.size() >= kReadBytes) return;
    socket_.async_wait(Socket::wait_read, [self = shared_from_this(), turn = turn_](ErrorCode error) {
      if (turn != self->turn_) return;
      if (!error) self->socket_.non_blocking(true, error);
      if (!error) self->input_.commit(self->socket_.read_some(self->input_.prepare(kReadBytes), error));
      if (error && error != asio::error::would_block) return self->close();
      self->await_hang_up();
    });
  }

  void await_silence() {
    silence_.expires_after(site_.options.heartbeat);
    silence_.async_wait([self = shared_from_this()](ErrorCode error) {
      if (const auto watcher = self->watcher_.lock(); watcher && !error) watcher->on_silence();
    });
    if (!open_) silence_.cancel();
  }

  void set_deadline() { set_deadline(Clock::now() + patience_); }

  void set_deadline(Clock::time_point time) {
    if (!open_) return;
    deadline_.expires_at(time);
    deadline_.async_wait([self = shared_from_this()](ErrorCode error) {
      if (!error && self->deadline_.expiry() <= Clock::now()) self->close();
    });
  }

  void queue_head() {
    // The next request could not be told from the rest of a body that was left unread.
    keep_alive_ = keep_alive_ && parser_->is_done();
    head_.keep_alive(keep_alive_);
    head_.set(http::field::cache_control, "no-store");
    head_.set("X-Content-Type-Options", "nosniff");
    std::ostringstream text;
    text << head_.base();
    queued_ += text.str();
  }

  void queue_events(std::string_view events) {
    if (!std::exchange(streaming_, true)) {
      head_.set(http::field::content_type, "text/event-stream; charset=utf-8");
      head_.set("X-Accel-Buffering", "no");
      head_.chunked(head_.version() >= 11);
      keep_alive_ = keep_alive_ && head_.chunked();
      queue_head();
    }
    if (head_.chunked() && !events.empty()) {
      queued_ += beast::buffers_to_string(http::make_chunk(asio::buffer(events.data(), events.size())));
    } else {
      queued_ += events;
    }
  }

  void complete() {
    phase_ = Phase::Answered;
    watcher_.reset();
    silence_.cancel();
    flush();
  }

  void flush() {
    if (!unsent_.resize(queued_.size() + sending_.size())) return close();
    if (!open_ || !sending_.empty()) return;
    if (queued_.empty()) return on_all_sent();
    sending_ = std::exchange(queued_, {});
    write_from(0);
  }

  void write_from(std::size_t offset) {
    set_deadline();
    socket_.async_write_some(asio::buffer(sending_) + offset,
                             [self = shared_from_this(), offset](ErrorCode error, std::size_t written) {
                               if (error) return self->close();
                               if (offset + written < self->sending_.size()) return self->write_from(offset + written);
                               std::string().swap(self->sending_);
                               self->flush();
                             });
  }

  void on_all_sent() {
    if (phase_ == Phase::Answering) deadline_.expires_at(Clock::time_point::max());
    if (phase_ != Phase::Answered) return;
    ++turn_;
    ErrorCode ignored;
    socket_.cancel(ignored);
    if (keep_alive_) return read_head();
    // Closing with input unread would reset the connection, and the client might never see the response.
    socket_.shutdown(Socket::shutdown_send, ignored);
    input_.clear();
    discard_input(Clock::now());
  }

  // Goes on while input keeps coming, since many clients send their whole body before they look for a response.
  void discard_input(Clock::time_point since) {
    set_deadline(std::min(Clock::now() + kPartingTime, since + patience_));
    socket_.async_read_some(input_.prepare(kReadBytes),
                            [self = shared_from_this(), since](ErrorCode error, std::size_t) {
                              if (error) return self->close();
                              self->discard_input(since);
                            });
  }

  void close() {
    if (!open_.exchange(false)) return;
    ErrorCode ignored;
    socket_.close(ignored);
    deadline_.cancel();
    silence_.cancel();
    hang_up_.request_stop();
    if (const auto watcher = std::exchange(watcher_, {}).lock()) watcher->on_hang_up();
  }

  Seat seat_;  // first, so that it is given up only when the rest no longer needs the listener
  Site& site_;
  Socket socket_;
  const Strand strand_ = socket_.get_executor();
  std::string peer_;
  Timer deadline_{strand_};
  Timer silence_{strand_};
  std::chrono::milliseconds patience_ = site_.options.io_timeout;
  std::atomic<bool> open_ = true;
  std::stop_source hang_up_;
  bool draining_ = false;

  Phase phase_ = Phase::Reading;
  std::uint64_t turn_ = 0;  // counts requests
  beast::flat_buffer input_{kMaxUnparsedBytes};
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  bool keep_alive_ = false;
  bool head_only_ = false;

  std::weak_ptr<ExchangeWatcher> watcher_;
  http::response<http::empty_body> head_;
  bool streaming_ = false;
  std::string queued_;
  std::string sending_;
  ByteBudget::Share unsent_{site_.unsent};
};

}  // namespace

ApiError too_much_in_flight(const ServerOptions& options) {
  return {503, fmt::format("this request and the others being read would take over {} bytes (--max-in-flight-mb)",
                           options.max_in_flight_bytes)};
}

class HttpServer::Listener {
 public:
  Listener(const ServerOptions& options, HttpHandler& handler) : site_{options, handler} {
    try {
      const auto found = Tcp::resolver(io_).resolve(options.host, std::to_string(options.port), Tcp::resolver::passive);
      acceptor_ = Acceptor(strand_, found.begin()->endpoint());
    } catch (const boost::system::system_error& error) {
      throw std::runtime_error(fmt::format("cannot listen on {} port {}: {}; choose another with --host or --port",
                                           options.host, options.port, error.code().message()));
    }
    const Tcp::endpoint bound = acceptor_.local_endpoint();
    const std::string address = bound.address().to_string();
    url_ = fmt::format("http://{}:{}", bound.address().is_v6() ? "[" + address + "]" : address, bound.port());
    accept();
    for (int i = 0; i < kIoThreads; ++i) threads_.emplace_back([this] { run(); });
  }

  ~Listener() { io_.stop(); }

  [[nodiscard]] const std::string& url() const { return url_; }

  void shut_down(std::chrono::milliseconds grace) {
    asio::post(strand_, [this] { stop_listening(); });
    std::unique_lock lock(site_.mutex);
    site_.changed.wait(lock, [this] { return !site_.listening; });
    site_.changed.wait_for(lock, grace, [this] { return site_.connections.empty(); });
    lock.unlock();
    tell_connections(&Connection::close_soon);
    lock.lock();
    site_.changed.wait(lock, [this] { return site_.connections.empty(); });
  }

 private:
  using Acceptor = asio::basic_socket_acceptor<Tcp, Strand>;

  // An exception, such as for want of memory, costs only the connection whose work threw it.
  void run() {
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& error) {
        spdlog::error("a connection failed: {}", error.what());
      }
    }
  }

  void accept() {
    acceptor_.async_accept(asio::make_strand(io_), [this](ErrorCode error, Socket socket) {
      if (!acceptor_.is_open()) return;
      if (!error) {
        accept();
        return std::make_shared<Connection>(site_, std::move(socket))->start();
      }
      // Out of file descriptors, most likely: trying again at once would spin.
      pause_.expires_after(std::chrono::milliseconds(100));
      pause_.async_wait([this](ErrorCode) { accept(); });
    });
  }

  void stop_listening() {
    ErrorCode ignored;
    acceptor_.close(ignored);
    tell_connections(&Connection::close_when_idle);
    const std::scoped_lock lock(site_.mutex);
    site_.listening = false;
    site_.changed.notify_all();
  }

  void tell_connections(void (Connection::*action)()) {
    std::unique_lock lock(site_.mutex);
    const auto connections = site_.connections;
    lock.unlock();
    for (const auto& entry : connections) {
      if (const auto connection = entry.lock()) connection->post([action, to = connection.get()] { (to->*action)(); });
    }
  }

  Site site_;
  asio::io_context io_;
  Strand strand_ = asio::make_strand(io_);
  Acceptor acceptor_{strand_};
  Timer pause_{strand_};
  asio::executor_work_guard<asio::io_context::executor_type> keep_running_{io_.get_executor()};
  std::string url_;
  std::vector<std::jthread> threads_;
};

HttpServer::HttpServer(const ServerOptions& options, HttpHandler& handler)
    : listener_(std::make_unique<Listener>(options, handler)) {}
HttpServer::~HttpServer() = default;

std::string HttpServer::url() const { return listener_->url(); }
void HttpServer::shut_down(std::chrono::milliseconds grace) { listener_->shut_down(grace); }

}  // namespace outrider
