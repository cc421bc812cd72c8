// A thread per row writes the offsets of the clouds that start there, to the device and the host.
#include "batch_vector/batch_vector.h"
#include "common/mailbox.cuh"

namespace layerzoo {
namespace {

constexpr int64_t kUsualRoom = 1024;  // offsets; more clouds take a second pass

struct Scan {
  CloudNumbers numbers;
  int64_t* on_device;  // (room,)
  int64_t* on_host;    // (room,), without the offsets past the last cloud
  int64_t *last_number, *is_sorted;
};

__global__ void mark_starts(const Scan first, const Scan second, int64_t room) {
  const Scan scan = blockIdx.x % 2 ? second : first;
  const CloudNumbers& numbers = scan.numbers;
  const int64_t item = int64_t{blockIdx.x / 2} * blockDim.x + threadIdx.x;
  if (item < room && item > numbers[numbers.rows - 1]) scan.on_device[item] = numbers.rows;
  if (item >= numbers.rows) return;
  const int64_t number = numbers[item], previous = numbers[item - 1];
  if (item == numbers.rows - 1) *scan.last_number = number;
  if (numbers.is_out_of_order(item)) *scan.is_sorted = false;
  for (int64_t cloud = min(number, room - 1); cloud > previous && cloud >= 0; --cloud) {
    scan.on_device[cloud] = scan.on_host[cloud] = item;
  }
}

std::array<CloudOffsets, 2> scan_both(const std::array<CloudNumbers, 2>& vectors, int64_t room,
                                      CudaRuntime& runtime) {
  int64_t *on_device = runtime.scratch<int64_t>(2 * room), *on_host = mailbox(2 * room + 4);
  Scan scans[2];
  for (int side = 0; side < 2; ++side) {
    int64_t* findings = on_host + 2 * room + 2 * side;
    findings[0] = -1, findings[1] = true;
    scans[side] = {vectors[side], on_device + side * room, on_host + side * room, findings,
                   findings + 1};
  }
  Grid grid = thread_per_item(std::max({vectors[0].rows, vectors[1].rows, room}));
  grid.blocks *= 2;
  launch(mark_starts, grid, runtime, scans[0], scans[1], room);
  wait_for(runtime);

  int64_t clouds = 1;
  for (const Scan& scan : scans) {
    scan.numbers.check(*scan.is_sorted, *scan.last_number);
    clouds = std::max(clouds, *scan.last_number + 1);
  }
  if (clouds >= room) return scan_both(vectors, clouds + 1, runtime);
  std::array<CloudOffsets, 2> found;
  for (int side = 0; side < 2; ++side) {
    const Scan& scan = scans[side];
    found[side].on_host.assign(scan.on_host, scan.on_host + *scan.last_number + 1);
    found[side].on_host.resize(clouds + 1, scan.numbers.rows);
    found[side].on_device = scan.on_device;
  }
  return found;
}

}  // namespace

std::array<CloudOffsets, 2> find_offsets(const std::array<CloudNumbers, 2>& vectors,
                                         CudaRuntime& runtime) {
  if (vectors[0].batch || vectors[1].batch) return scan_both(vectors, kUsualRoom, runtime);
  return {CloudOffsets{{0, vectors[0].rows}, nullptr}, CloudOffsets{{0, vectors[1].rows}, nullptr}};
}

const int64_t* to_device(const std::vector<int64_t>& values, CudaRuntime& runtime) {
  int64_t* copy = runtime.scratch<int64_t>(values.size());
  // The call returns once it has read pageable memory.
  check_cuda(cudaMemcpyAsync(copy, values.data(), values.size() * sizeof(int64_t),
                             cudaMemcpyHostToDevice, runtime.stream()));
  return copy;
}

}  // namespace layerzoo
