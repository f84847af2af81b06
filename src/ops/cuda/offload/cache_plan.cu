// The planning kernel of cache_plan.h. Its first block decides where each of a layer's chosen experts is computed, and
// its second predicts the next layer's misses. Both have a thread for each expert.
#include "ops/cuda/experts/int8_mma.cuh"
#include "ops/cuda/experts/routing.cuh"
#include "ops/cuda/offload/cache_plan.h"
#include "ops/offload/expert_product.h"

namespace outrider::ops::cuda {
namespace {

static_assert(sizeof(QuantSlab) == sizeof(HostQuantSlab));

struct Planning {
  CachePlan plan;
  LayerSlots slots;
  std::array<std::int16_t, kMostCpuJobItems> chosen;  // each row's experts, best first
  int items;
  Prediction prediction;  // empty unless they were made for this layer
  float staged;           // how many experts' worth of bytes the prefetch kernel has claimed
};

template <std::size_t Size>
OUTRIDER_DEVICE int place_in(const std::array<int, Size>& list, int count, int expert) {
  int place = Size;
#pragma unroll
  for (int i = 0; i < Size; ++i) place = i < count && list[i] == expert ? i : place;
  return place;
}

OUTRIDER_DEVICE float staged_part(const Planning& p, int place) {
  return place < p.prediction.staged_count ? __saturatef(p.staged - static_cast<float>(place)) : 0;
}

OUTRIDER_DEVICE HeadStart head_start(const Planning& p, int expert) {
  const Prediction& prediction = p.prediction;
  if (place_in(prediction.warmed, prediction.warmed_count, expert) < Prediction::kMostWarmed) return HeadStart::Cpu;
  const float part = staged_part(p, place_in(prediction.staged, prediction.staged_count, expert));
  return part > 0.5F ? HeadStart::MostlyStaged : (part > 0 ? HeadStart::Bus : HeadStart::None);
}

OUTRIDER_DEVICE void read_prefetch_progress(const PlanArguments& a, Planning& p) {
  const PrefetchQueue& queue = *a.queue;
  const int unclaimed = __ldcv(&queue.unclaimed);
  const int offered = queue.offered;
  p.prediction = queue.prediction;
  p.staged = static_cast<float>(offered - max(unclaimed, 0)) / static_cast<float>(a.host.pieces);
  if (p.prediction.layer != a.layer) p.prediction = {};
}

// The prefetch kernel may have claimed more since its progress was read. The fetch kernel copies the rest.
OUTRIDER_DEVICE void stop_prefetch(const PlanArguments& a, const Planning& p) {
  PrefetchQueue& queue = *a.queue;
  FetchOrders& orders = *a.orders;
  const int offered = queue.offered;
  const unsigned due = queue.due;
  const int claimed = offered - max(atomicExch(&queue.unclaimed, 0), 0);
  queue.offered = 0;
  orders.staged_pieces = claimed;
  orders.due = queue.due = due + claimed;
#pragma unroll
  for (int i = 0; i < Prediction::kMostStaged; ++i)
    orders.staged[i] = i < p.prediction.staged_count ? p.prediction.staged[i] : -1;
}

OUTRIDER_DEVICE void count_choices(const PlanArguments& a, int rows, Planning& p) {
  if (a.choices.counts != nullptr) {
    if (thread_index() < a.experts) p.plan.choices[thread_index()] = a.choices.counts[thread_index()];
    return;
  }
  for (int row = warp_index(); row < rows; row += warp_count()) {
    const int chosen = choose_experts(a.choices.logits + row * logit_stride(a.experts), a.experts, a.active);
    if (lane_index() >= a.active) continue;
    atomicAdd(&p.plan.choices[chosen], 1);
    if (row < kMostCpuJobRows) p.chosen[row * a.active + lane_index()] = static_cast<std::int16_t>(chosen);
  }
}

template <class Value>
OUTRIDER_DEVICE void post(Sequenced<Value>& place, Value value, std::uint32_t seqno) {
  const std::uint64_t word = std::uint64_t{seqno} << 32 | std::bit_cast<std::uint32_t>(value);
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(&place), "l"(word));
}

// The activations cross the bus while the plan is made. The later warps start, since the first are choosing experts.
OUTRIDER_DEVICE void send_rows(const PlanArguments& a, int rows, std::uint32_t seqno) {
  constexpr int kLoads = 4;
  const auto* from = static_cast<const std::uint32_t*>(a.choices.quants);
  constexpr int kWords = sizeof(QuantSlab) / sizeof(*from);
  const int row_words = ceil_div(a.width, kSlab) * kWords;
  const int padding = quant_stride(a.width) * kWords - row_words;
  const int words = rows * row_words;
  for (int first = (thread_index() + kMaxExperts / 2) % kMaxExperts; first < words; first += kLoads * kMaxExperts) {
    std::array<std::uint32_t, kLoads> values;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int word = min(first + i * kMaxExperts, words - 1);
      values[i] = from[padding == 0 ? word : word + word / row_words * padding];
    }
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
    if (p.plan.slots[p.chosen[i]] != kNoSlot) continue;
    const int item = atomicAdd(&p.items, 1);
    const int row = i / a.active;
    const int warm_index = place_in(p.prediction.warmed, p.prediction.warmed_count, p.chosen[i]);
    post(cpu_job.items[item], {p.chosen[i], static_cast<std::int8_t>(row), static_cast<std::int8_t>(warm_index)},
         seqno);
    record.choices[item] = i + row;
  }
  __syncthreads();
  if (thread_index() != 0) return;
  post(cpu_job.header, {static_cast<std::int16_t>(a.layer), static_cast<std::int16_t>(p.items)}, seqno);
  record.count = p.items;
}

OUTRIDER_DEVICE int count_fetches(const Planning& p, int misses, float cpu_share) {
  float staged = 0;
  int mostly_staged = 0;
#pragma unroll
  for (int i = 0; i < Prediction::kMostStaged; ++i) {
    const float part =
        i < p.prediction.staged_count && p.plan.choices[p.prediction.staged[i]] > 0 ? staged_part(p, i) : 0;
    staged += part;
    mostly_staged += part > 0.5F ? 1 : 0;
  }
  // Without prefetch, one miss must be fetched or the cache would never change.
  const bool may_fetch_none = p.staged > 0 && p.prediction.staged_count > 0;
  return fetched_among(misses, cpu_share, staged, max(mostly_staged, may_fetch_none ? 0 : 1));
}

OUTRIDER_DEVICE void make_plan(const PlanArguments& a, int rows, Planning& p) {
  CachePlan& plan = p.plan;
  const int index = thread_index();
  const bool real = index < a.experts;
  const bool is_last = index == kMaxExperts - 1;
  plan.choices[index] = 0;
  if (index == 0) p.items = 0;
  const int kept = a.slots->kept;
#pragma unroll
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix)
    p.slots.indices[matrix][index] = a.slots->indices[matrix][index];
  __syncthreads();
  pdl_wait();
  CpuJobRecord* record = a.cpu_jobs.record;
  const float cpu_share = record != nullptr ? *a.cpu_jobs.cpu_share : 0;
  const std::uint32_t seqno = record != nullptr ? record->seqno + 1 : 0;
  const ExpertState state = a.states[index];
  FetchOrders& orders = *a.orders;
  ExpertTraffic traffic = is_last ? orders.traffic : ExpertTraffic{};
  if (is_last) read_prefetch_progress(a, p);
  if (record != nullptr) send_rows(a, rows, seqno);
  count_choices(a, rows, p);
  plan.states[index] = state;
  __syncthreads();
  const int misses = __syncthreads_count(real && plan.rate(index, rows, head_start(p, index), a.for_good));
  if (real) plan.sort(index, a.experts);
  const int chosen = __syncthreads_count(plan.choices[index] > 0);
  const int fetched = a.host.pinned || record == nullptr ? count_fetches(p, misses, cpu_share) : 0;
  if (index < fetched) plan.place(index, a.experts, kept);
  __syncthreads();

  if (record != nullptr && index == 0) record->seqno = seqno;
  if (fetched < misses) {
    send_cpu_job(a, rows, seqno, p);
  } else if (record != nullptr && index == 0) {
    record->count = 0;
    *a.cpu_jobs.cpu_share = share_after_no_cpu_job(cpu_share);
  }
  if (real) {
    a.states[index] = plan.states[index];
    // For the CPU's experts the kernels multiply whatever the first slot holds, and drop the result.
    const int slot = max(plan.slots[index], 0);
#pragma unroll
    for (int matrix = 0; matrix < kExpertMatrices; ++matrix)
      orders.indices[matrix][index] = p.slots.indices[matrix][slot];
    orders.fetches[index] = plan.expert_at(index);
    orders.is_fetched[plan.expert_at(index)] = index < fetched;
  }
  if (is_last) {
    stop_prefetch(a, p);
    orders.fetch_count = fetched;
    if (a.choices.counts == nullptr) {
      traffic = {traffic.hits + chosen - misses, traffic.misses + misses, traffic.on_cpu + misses - fetched};
      orders.traffic = traffic;
      *a.traffic = traffic;
    }
  }
}

// Goes through every row's first choice, then every row's second, and so on.
OUTRIDER_DEVICE void predict(const PlanArguments& a, int rows, Planning& p) {
  const NextLayer& next = a.next;
  pdl_wait();
  const bool missing = next.states[thread_index()].slot == kNoSlot;
  for (int row = warp_index(); row < rows; row += warp_count()) {
    const int chosen = choose_experts(a.choices.next_logits + row * kMaxExperts, next.experts, a.active);
    if (lane_index() < a.active) p.chosen[lane_index() * rows + row] = static_cast<std::int16_t>(chosen);
  }
  p.plan.choices[thread_index()] = missing ? 1 : 0;
  __syncthreads();
  if (thread_index() != 0) return;
  p.prediction = {.layer = a.layer + 1};
  for (int i = 0; i < rows * a.active; ++i) {
    const int expert = p.chosen[i];
    if (p.plan.choices[expert] != 0 && !p.prediction.add(expert, next.cpu_helps, next.bus_helps)) break;
    p.plan.choices[expert] = 0;
  }
  a.orders->next = p.prediction;
  if (next.cpu_helps) next.cpu_job->hint = WarmHint(p.prediction);
}

__global__ void __launch_bounds__(kMaxExperts, 2) plan_kernel(const __grid_constant__ PlanArguments a) {
  __shared__ Planning p;
  touch_arguments(a);
  pdl_trigger();
  const int rows = a.step->counts.rows;
  block_index() == 0 ? make_plan(a, rows, p) : predict(a, rows, p);
}

__global__ void __launch_bounds__(kMaxExperts) rate_kernel(const __grid_constant__ PlanArguments a) {
  __shared__ CachePlan plan;
  const int expert = thread_index();
  pdl_wait();
  pdl_trigger();
  if (expert >= a.experts) return;
  plan.states[expert] = a.states[expert];
  plan.choices[expert] = a.choices.counts[expert];
  plan.rate(expert, a.step->counts.rows);
  a.states[expert].score = plan.states[expert].score;
}

}  // namespace

void rate_experts(Context& context, const PlanArguments& arguments) {
  context.launch(rate_kernel, {1, kMaxExperts}, arguments);
}

void plan_cache(Context& context, const PlanArguments& arguments) {
  context.launch(plan_kernel, {arguments.choices.next_logits != nullptr ? 2U : 1U, kMaxExperts}, arguments);
}

}  // namespace outrider::ops::cuda
