// The kernel that decides where each of a layer's chosen experts is computed, and guesses at the next layer's.
#include "ops/cuda/experts/int8_mma.cuh"
#include "ops/cuda/experts/routing.cuh"
#include "ops/cuda/offload/cache_plan.h"
#include "ops/offload/tile_product.h"

namespace outrider::ops::cuda {
namespace {

static_assert(sizeof(QuantSlab) == sizeof(HostQuantSlab));

struct Planning {
  CachePlan turn;
  std::array<std::int16_t, kMostCpuJobItems> chosen;  // by row and rank
  int items;
  Prediction guesses;  // empty unless they were made for this layer
  float staged;        // how many experts' worth of them
};

template <std::size_t Size>
OUTRIDER_DEVICE int place_in(const std::array<int, Size>& list, int count, int expert) {
  int place = Size;
#pragma unroll
  for (int i = 0; i < Size; ++i) place = i < count && list[i] == expert ? i : place;
  return place;
}

OUTRIDER_DEVICE float staged_part(const Planning& p, int place) {
  return place < p.guesses.staged_count ? __saturatef(p.staged - static_cast<float>(place)) : 0;
}

OUTRIDER_DEVICE HeadStart head_start(const Planning& p, int expert) {
  const Prediction& guesses = p.guesses;
  if (place_in(guesses.warmed, guesses.warmed_count, expert) < Prediction::kMostWarmed) return HeadStart::Cpu;
  const float part = staged_part(p, place_in(guesses.staged, guesses.staged_count, expert));
  return part > 0.5F ? HeadStart::MostlyStaged : (part > 0 ? HeadStart::Bus : HeadStart::None);
}

OUTRIDER_DEVICE void look_at_stage(const PlanArguments& a, Planning& p) {
  const Courier& courier = *a.courier;
  const int unclaimed = __ldcv(&courier.unclaimed);
  const int offered = courier.offered;
  p.guesses = courier.guesses;
  p.staged = static_cast<float>(offered - max(unclaimed, 0)) / static_cast<float>(a.home.pieces);
  if (p.guesses.layer != a.layer) p.guesses = {};
}

// The courier has gone on working since the look, and leaves the rest to the fetching kernel.
OUTRIDER_DEVICE void stop_courier(const PlanArguments& a, const Planning& p) {
  Courier& courier = *a.courier;
  FetchOrders& orders = *a.orders;
  const int offered = courier.offered;
  const unsigned due = courier.due;
  const int claimed = offered - max(atomicExch(&courier.unclaimed, 0), 0);
  courier.offered = 0;
  orders.staged_pieces = claimed;
  orders.due = courier.due = due + claimed;
#pragma unroll
  for (int i = 0; i < Prediction::kMostStaged; ++i)
    orders.staged[i] = i < p.guesses.staged_count ? p.guesses.staged[i] : -1;
}

OUTRIDER_DEVICE void count_choices(const PlanArguments& a, int rows, Planning& p) {
  if (a.choices.counts != nullptr) {
    if (thread_index() < a.experts) p.turn.choices[thread_index()] = a.choices.counts[thread_index()];
    return;
  }
  for (int row = warp_index(); row < rows; row += warp_count()) {
    const int chosen = choose_experts(a.choices.logits + row * logit_stride(a.experts), a.experts, a.active);
    if (lane_index() >= a.active) continue;
    atomicAdd(&p.turn.choices[chosen], 1);
    if (row < kMostCpuJobRows) p.chosen[row * a.active + lane_index()] = static_cast<std::int16_t>(chosen);
  }
}

template <class Value>
OUTRIDER_DEVICE void post(Sequenced<Value>& place, Value value, std::uint32_t seqno) {
  const std::uint64_t word = std::uint64_t{seqno} << 32 | std::bit_cast<std::uint32_t>(value);
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(&place), "l"(word));
}

// They cross the bus while the plan is made. The first warps are choosing experts.
OUTRIDER_DEVICE void send_rows(const PlanArguments& a, int rows, std::uint32_t seqno) {
  constexpr int kLoads = 4;
  const auto* from = static_cast<const std::uint32_t*>(a.choices.quants);
  const int words = rows * a.width / kSlab * static_cast<int>(sizeof(QuantSlab) / sizeof(*from));
  for (int first = (thread_index() + kMaxExperts / 2) % kMaxExperts; first < words; first += kLoads * kMaxExperts) {
    std::array<std::uint32_t, kLoads> values;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) values[i] = from[min(first + i * kMaxExperts, words - 1)];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kMaxExperts < words) post(a.cpu_jobs.inputs[first + i * kMaxExperts], values[i], seqno);
    }
  }
}

// Hands the CPU every choice of an expert that has no slot.
OUTRIDER_DEVICE void send_cpu_job(const PlanArguments& a, int rows, std::uint32_t seqno, Planning& p) {
  CpuJobRecord& record = *a.cpu_jobs.record;
  CpuJob& cpu_job = *a.cpu_jobs.cpu_job;
  for (int i = thread_index(); i < rows * a.active; i += thread_count()) {
    if (p.turn.slots[p.chosen[i]] != kNoSlot) continue;
    const int item = atomicAdd(&p.items, 1);
    const int row = i / a.active;
    const int guess = place_in(p.guesses.warmed, p.guesses.warmed_count, p.chosen[i]);
    post(cpu_job.items[item], {p.chosen[i], static_cast<std::int8_t>(row), static_cast<std::int8_t>(guess)}, seqno);
    record.choices[item] = i + row;
  }
  __syncthreads();
  if (thread_index() != 0) return;
  post(cpu_job.header, {static_cast<std::int16_t>(a.layer), static_cast<std::int16_t>(p.items)}, seqno);
  record.count = p.items;
}

OUTRIDER_DEVICE int count_fetches(const Planning& p, int misses, float cpu_share, int kept) {
  float staged = 0;
  int mostly_staged = 0;
#pragma unroll
  for (int i = 0; i < Prediction::kMostStaged; ++i) {
    const float part = i < p.guesses.staged_count && p.turn.choices[p.guesses.staged[i]] > 0 ? staged_part(p, i) : 0;
    staged += part;
    mostly_staged += part > 0.5F ? 1 : 0;
  }
  // Without a courier one must cross for the GPU to follow the traffic, and without slots to fill the first guest's.
  const bool may_fetch_none = p.staged > 0 && p.guesses.staged_count > 0 && kept > 0;
  return fetched_among(misses, cpu_share, staged, max(mostly_staged, may_fetch_none ? 0 : 1));
}

OUTRIDER_DEVICE void plan(const PlanArguments& a, int rows, Planning& p) {
  CachePlan& turn = p.turn;
  const int index = thread_index();
  const bool real = index < a.experts;
  const bool is_last = index == kMaxExperts - 1;
  turn.choices[index] = 0;
  if (index == 0) p.items = 0;
  __syncthreads();
  wait_for_inputs();
  CpuJobRecord* record = a.cpu_jobs.record;
  const float cpu_share = record != nullptr ? *a.cpu_jobs.cpu_share : 0;
  const std::uint32_t seqno = record != nullptr ? record->seqno + 1 : 0;
  const ExpertState state = a.states[index];
  FetchOrders& orders = *a.orders;
  ExpertTraffic traffic = is_last ? orders.traffic : ExpertTraffic{};
  if (is_last) look_at_stage(a, p);
  if (record != nullptr) send_rows(a, rows, seqno);
  count_choices(a, rows, p);
  turn.states[index] = state;
  __syncthreads();
  const int misses = __syncthreads_count(real && turn.rate(index, rows, head_start(p, index)));
  if (real) turn.sort(index, a.experts);
  const int chosen = __syncthreads_count(turn.choices[index] > 0);
  const int fetched = count_fetches(p, misses, cpu_share, a.slots.kept);
  if (index < fetched) turn.place(index, a.experts, a.slots.kept);
  __syncthreads();

  if (record != nullptr && index == 0) record->seqno = seqno;
  if (fetched < misses) {
    send_cpu_job(a, rows, seqno, p);
  } else if (record != nullptr && index == 0) {
    record->count = 0;
    *a.cpu_jobs.cpu_share = share_after_no_cpu_job(cpu_share);
  }
  if (real) {
    a.states[index] = turn.states[index];
    // For the CPU's experts the kernels multiply whatever the first slot holds, and drop the result.
    const int slot = max(turn.slots[index], 0);
#pragma unroll
    for (int matrix = 0; matrix < kExpertMatrices; ++matrix)
      orders.indices[matrix][index] = a.slots.index(matrix, slot);
    orders.fetches[index] = turn.ranked(index);
    orders.is_fetched[turn.ranked(index)] = index < fetched;
  }
  if (is_last) {
    stop_courier(a, p);
    orders.fetch_count = fetched;
    if (a.choices.counts == nullptr) {
      traffic = {traffic.hits + chosen - misses, traffic.misses + misses, traffic.on_cpu + misses - fetched};
      orders.traffic = traffic;
      *a.traffic = traffic;
    }
  }
}

// Goes through every row's first choice, then every row's second, and so on.
OUTRIDER_DEVICE void guess(const PlanArguments& a, int rows, Planning& p) {
  const NextLayer& next = a.next;
  wait_for_inputs();
  const bool missing = next.states[thread_index()].slot == kNoSlot;
  for (int row = warp_index(); row < rows; row += warp_count()) {
    const int chosen = choose_experts(a.choices.next_logits + row * kMaxExperts, next.experts, a.active);
    if (lane_index() < a.active) p.chosen[lane_index() * rows + row] = static_cast<std::int16_t>(chosen);
  }
  p.turn.choices[thread_index()] = missing ? 1 : 0;
  __syncthreads();
  if (thread_index() != 0) return;
  p.guesses = {.layer = a.layer + 1};
  for (int i = 0; i < rows * a.active; ++i) {
    const int expert = p.chosen[i];
    if (p.turn.choices[expert] != 0 && !p.guesses.add(expert, next.cpu_helps)) break;
    p.turn.choices[expert] = 0;
  }
  a.orders->next = p.guesses;
  if (next.cpu_helps) next.cpu_job->warning = WarmHint(p.guesses);
}

__global__ void __launch_bounds__(kMaxExperts, 2) plan_kernel(const __grid_constant__ PlanArguments a) {
  __shared__ Planning p;
  touch_arguments(a);
  release_next_kernel();
  const int rows = a.step->counts.rows;
  block_index() == 0 ? plan(a, rows, p) : guess(a, rows, p);
}

__global__ void __launch_bounds__(kMaxExperts) rate_kernel(const __grid_constant__ PlanArguments a) {
  __shared__ CachePlan turn;
  const int expert = thread_index();
  wait_for_inputs();
  release_next_kernel();
  if (expert >= a.experts) return;
  turn.states[expert] = a.states[expert];
  turn.choices[expert] = a.choices.counts[expert];
  turn.rate(expert, a.step->counts.rows);
  a.states[expert].score = turn.states[expert].score;
}

}  // namespace

void rate_experts(Context& context, const PlanArguments& arguments) {
  context.launch(rate_kernel, {1, kMaxExperts}, arguments);
}

void plan_cache(Context& context, const PlanArguments& arguments) {
  context.launch(plan_kernel, {arguments.choices.next_logits != nullptr ? 2U : 1U, kMaxExperts}, arguments);
}

}  // namespace outrider::ops::cuda
