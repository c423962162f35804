// What can be checked of the kernels' layers without a GPU. With no argument it lists its tests; with one it runs it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/layout.h"
#include "warpgemm/epilogue/activation_backward.h"
#include "warpgemm/epilogue/io/subtile_iterator.h"
#include "warpgemm/epilogue/io/wmma_iterator.cuh"
#include "warpgemm/epilogue/scaled.h"
#include "warpgemm/mainloop/pipeline.cuh"
#include "warpgemm/plan/cache.h"
#include "warpgemm/scheduler/grouped.cuh"
#include "warpgemm/scheduler/raster.h"
#include "warpgemm/scheduler/scheduler.h"
#include "warpgemm/warp/mma_sync_tile.cuh"

using namespace warpgemm;

#define CHECK(...)                                                       \
  if (!(__VA_ARGS__)) {                                                  \
    std::printf("%s:%d: false: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
    std::exit(1);                                                        \
  }

namespace {

template <int RowBytes>
void swizzle_spreads_a_column_over_all_banks() {
  for (int first = 0; first < 64; first += 8) {
    for (int chunk = 0; chunk < RowBytes / 16; ++chunk) {
      std::set<int> banks;
      for (int row = first; row < first + 8; ++row) {
        const int offset = swizzle<RowBytes>(row * RowBytes + chunk * 16);
        CHECK(offset / RowBytes == row);
        banks.insert(offset % 128 / 16);
      }
      CHECK(banks.size() == 8);
    }
  }
}

// The patterns of the PTX ISA's figures: a chunk's index is XORed with its 128-byte line's.
void swizzle_matches_the_hardware_patterns() {
  CHECK(swizzle<128>(1 * 128 + 0) == 1 * 128 + 16 && swizzle<128>(5 * 128 + 3 * 16 + 2) == 5 * 128 + 6 * 16 + 2);
  CHECK(swizzle<128>(8 * 128) == 8 * 128);
  CHECK(swizzle<64>(1 * 64) == 1 * 64 && swizzle<64>(2 * 64) == 2 * 64 + 16 && swizzle<64>(7 * 64 + 16) == 7 * 64 + 32);
}

template <class Layout>
void layout_gives_each_element_its_own_place() {
  std::set<int> offsets;
  for (int row = 0; row < Layout::kRows; ++row) {
    for (int k = 0; k < Layout::kTileK; ++k) offsets.insert(Layout::offset(row, k));
  }
  CHECK(offsets.size() == Layout::kRows * Layout::kTileK && *offsets.begin() == 0);
  CHECK(*offsets.rbegin() == Layout::kBytes - Layout::kElementBytes);
}

// Plays ldmatrix on the addresses that a warp tile gives, and checks what each lane receives against the fragment
// layout of mma.sync m16n8k16.
template <Major MajorDimension, int WarpSide, int Apart>
void ldmatrix_delivers_the_instructions_fragments() {
  using Layout = OperandLayout<128, MajorDimension>;
  using Policy = warp::MmaSyncPolicy<arch::MmaSync<Shape<16, 8, 16>, Float16>, Shape<Apart, Apart>>;
  using Tile = warp::MmaSyncTile<Shape<WarpSide, WarpSide>, Policy, Layout, Layout>;
  for (int place = 0; place < 128 / WarpSide; ++place) {
    const Position origin = Tile::origin(place, place);
    for (int i = 0; i < WarpSide / 16 * Tile::kKBlocks * 32 * 4 * 2; ++i) {
      const int half = i % 2, matrix = i / 2 % 4, lane = i / 8 % 32, k_block = i / 256 % 4, block = i / 1024;
      const int pair = lane % 4 * 2 + half;
      const int line = MajorDimension == Major::K ? lane / 4 : pair,
                along = MajorDimension == Major::K ? pair : lane / 4;
      const Tile addressing(origin.row, origin.column, matrix * 8 + line);
      const int row = origin.row + block * 16 * Apart + lane / 4,
                column = origin.column + block * 16 * Apart + lane / 4;
      const int k = k_block * 16 + pair;
      CHECK(addressing.offset_a(block, k_block) + along * 2 ==
            Layout::offset(row + matrix % 2 * 8, k + matrix / 2 * 8));
      CHECK(addressing.offset_b(block, k_block) + along * 2 ==
            Layout::offset(column + matrix / 2 * 8 * Apart, k + matrix % 2 * 8));
    }
  }
}

// Fills each lane's accumulator with its own coordinates, and iterates over it as the epilogue does.
template <int Fragments, int Columns, int FragmentStride, int SubtileColumns>
void the_iterator_finds_every_element_where_it_belongs() {
  using Accumulator = warp::Accumulator<float, Fragments, Columns, FragmentStride>;
  using Iterator = epilogue::SubtileIterator<Accumulator, SubtileColumns>;
  using Fragment = typename Iterator::Fragment;
  std::set<float> seen;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    Accumulator acc;
    for (int fragment = 0; fragment < Fragments; ++fragment) {
      for (int i = 0; i < Columns / 2; ++i) {
        const int row = fragment * FragmentStride + (lane >> 2) + (i & 2 ? 8 : 0),
                  column = (i >> 2) * 8 + (lane & 3) * 2 + (i & 1);
        acc.fragments[fragment].values[i] = static_cast<float>(row * 1000 + column);
      }
    }
    for (int index = 0; index < Iterator::kIterations; ++index) {
      Fragment subtile;
      Iterator::copy_subtile(subtile, acc, index);
      for (int i = 0; i < Fragment::kValues; ++i) {
        const Position at = Iterator::position({}, index).moved(Fragment::row(lane, i), Fragment::column(lane, i));
        CHECK(subtile.values[i] == static_cast<float>(at.row * 1000 + at.column));
        seen.insert(subtile.values[i]);
      }
    }
  }
  CHECK(seen.size() == Fragments * 16 * Columns);
}

void interleaved_warps_cover_their_tile_once() {
  using Policy = warp::MmaSyncPolicy<arch::MmaSync<Shape<16, 8, 16>, Float16>, Shape<2, 4>>;
  using Layout = OperandLayout<128, Major::K>;
  using Tile = warp::MmaSyncTile<Shape<32, 32>, Policy, Layout, Layout>;
  using Iterator = epilogue::SubtileIterator<Tile::Accumulator, 16>;
  std::set<std::pair<int, int>> seen;
  for (int thread = 0; thread < 16 * kWarpSize; ++thread) {
    const int warp = thread / kWarpSize, lane = thread % kWarpSize;
    for (int i = 0; i < Iterator::kIterations * Iterator::Fragment::kValues; ++i) {
      const int value = i % Iterator::Fragment::kValues;
      const Position at = Iterator::position(Tile::origin(warp % 4, warp / 4), i / Iterator::Fragment::kValues)
                              .moved(Iterator::Fragment::row(lane, value), Iterator::Fragment::column(lane, value));
      CHECK(at.row < 128 && at.column < 128 && at.row / 16 % 2 == warp % 2 && at.column / 8 % 4 == warp / 4);
      seen.insert({at.row, at.column});
    }
  }
  CHECK(seen.size() == 128 * 128);
}

void a_capability_gets_the_newest_architecture_that_it_reaches() {
  CHECK(arch::features_of(52).arch == Arch::Sm50 && arch::features_of(87).arch == Arch::Sm86);
  CHECK(arch::features_of(110).has_tcgen05() && !arch::features_of(121).has_tcgen05());
  CHECK(arch::Sm90::kFeatures.has_wgmma() && !arch::Sm100::kFeatures.has_wgmma());
  CHECK(arch::Sm61::kFeatures.has_dp4a() && !arch::Sm60::kFeatures.has_dp4a());
  CHECK(arch::Sm70::kFeatures.has_wmma() && !arch::Sm61::kFeatures.has_wmma());
  CHECK(arch::Sm75::kFeatures.has_mma_sync() && !arch::Sm72::kFeatures.has_mma_sync());
  CHECK(arch::Sm80::kFeatures.has_async_copy() && !arch::Sm75::kFeatures.has_async_copy());
  CHECK(arch::Sm75::kMinCapability == 75 && arch::Sm75::kSharedBytes == 65536);
}

struct SmallTiles {
  using OutputTile = Shape<512, 8, 4>;  // so that a band has few tiles
};

// Each list of ends, and the sizes of the groups of 9000 rows that it stands for.
const std::vector<std::pair<std::vector<int>, std::vector<int>>> kGroupings = {
    {{1, 1, 514, 9000}, {1, 0, 513, 8486}},
    {{0, 0, 0}, {0, 0, 0}},
    {{700, 3, -5, 8000}, {700, 0, 0, 7300}},
    {{INT_MIN, 5, INT_MAX, 12}, {0, 5, 8995, 0}},
};

// Calls `use(scheduler, work)` for every tile of every block, and checks that a cluster's blocks keep in step.
template <Grouping Side, class Cluster>
void each_grouped_tile(const Problem& problem, int sm_count, auto use) {
  using Scheduler = scheduler::Grouped<SmallTiles, Side, Cluster>;
  const auto params = Scheduler::make_params(problem, {}, sm_count);
  int tiles_of_first = 0;
  for (int block = 0; block < params.grid.blocks; ++block) {
    const Scheduler scheduler(params, block);
    int tiles = 0;
    for (auto work = scheduler.first(); scheduler.has(work); work = scheduler.next(work), ++tiles) use(scheduler, work);
    if (scheduler.rank() == 0) tiles_of_first = tiles;
    CHECK(tiles == tiles_of_first);
  }
}

template <int ClusterM, int ClusterN>
void groups_of_rows_cover_each_output_once_with_their_own_weight() {
  constexpr int kRows = 9000, kColumns = 20;
  for (const auto& [ends, sizes] : kGroupings) {
    for (const int sm_count : {2, 7, 132}) {
      const int groups = static_cast<int>(ends.size());
      std::vector<int> owners(kRows * kColumns, -1), expected;
      for (int group = 0; group < groups; ++group) expected.insert(expected.end(), sizes[group] * kColumns, group);
      expected.resize(owners.size(), groups);
      const Matrix output = windows_ending_at_each_row({owners.data(), DataType::Int32, 0, kColumns, 1}, kRows);
      const Groups of_rows{Grouping::Rows, groups, ends.data(), /*zeroes_rest=*/true};
      const Problem problem =
          Problem{.batch = groups, .m = kRows, .n = kColumns, .k = 9, .groups = of_rows}.in_windows();
      each_grouped_tile<Grouping::Rows, Shape<ClusterM, ClusterN>>(
          problem, sm_count, [&](const auto& scheduler, auto work) {
            const Position at = scheduler.origin(work);
            const OperandOrigins tile = scheduler.operands(work);
            CHECK(at.batch < problem.batch && at.row >= 0 && tile.b.row == at.column);
            CHECK(tile.a.batch == 0 && tile.a.row == outside_windows(at, kRows).row);
            CHECK(scheduler.k_range(work).count == (tile.b.batch < groups ? 3 : 0));
            for (int row = at.row; row < std::min(at.row + 512, problem.m); ++row) {
              for (int column = at.column; column < std::min(at.column + 8, kColumns); ++column) {
                int* owner = output.at<int>({at.batch, row, column});
                CHECK(owner == &owners.at((tile.a.row + row - at.row) * kColumns + column) && *owner == -1);
                *owner = tile.b.batch;
              }
            }
          });
      CHECK(owners == expected);
    }
  }
}

void groups_of_k_give_each_tile_its_own_terms() {
  constexpr int kTerms = 9000;
  std::vector<int> numbers(kTerms);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Matrix operand{.data = numbers.data(), .type = DataType::Int32, .column_stride = 1};
  for (const auto& [ends, sizes] : kGroupings) {
    const int groups = static_cast<int>(ends.size());
    const Problem problem = Problem{
        .batch = groups,
        .m = 3000,
        .n = 20,
        .k = kTerms,
        .a = operand,
        .b = operand,
        .groups = {Grouping::K, groups,
                   ends.data()}}.in_windows();
    std::set<std::tuple<int, int, int>> seen;
    each_grouped_tile<Grouping::K, Shape<2, 1>>(problem, 14, [&](const auto& scheduler, auto work) {
      const Position at = scheduler.origin(work);
      const OperandOrigins tile = scheduler.operands(work);
      CHECK(seen.emplace(at.batch, at.row, at.column).second);
      int begin = 0;
      for (int group = 0; group < at.batch; ++group) begin += sizes[group];
      std::vector<int> terms, expected(sizes[at.batch]);  // as TMA would load them, without its zeros
      std::iota(expected.begin(), expected.end(), begin);
      for (int k = std::max(tile.a.column, 0); k < tile.a.column + 4 * scheduler.k_range(work).count; ++k) {
        terms.push_back(*problem.a.at<int>({tile.a.batch, 0, k}));
        CHECK(terms.back() == *problem.b.at<int>({tile.b.batch, 0, k - tile.a.column + tile.b.column}));
      }
      CHECK(terms == expected && tile.k_end == sizes[at.batch]);
    });
    CHECK(static_cast<int>(seen.size()) == groups * 6 * 3);
  }
}

void the_raster_visits_every_tile_once() {
  for (const int group : {1, 3, 8}) {
    for (int i = 0; i < 3 * 20 * 7; ++i) {
      const int batch = i % 3, rows = i / 3 % 20, columns = i / 60;
      const Extent output{batch, std::max(rows * 128 - 5, 0), columns * 192};
      const scheduler::Raster<Shape<128, 192>> order(output, group);
      std::set<std::tuple<int, int, int>> seen;
      for (int index = 0; index < order.count(); ++index) {
        const Position at = order[index];
        CHECK(at.batch < batch && at.row < output.rows && at.column < output.columns);
        CHECK(at.row % 128 == 0 && at.column % 192 == 0);
        seen.insert({at.batch, at.row, at.column});
      }
      CHECK(order.count() == batch * rows * columns && std::ssize(seen) == order.count());
    }
  }
}

void the_raster_keeps_a_wave_compact() {
  const scheduler::Raster<Shape<256, 256>> order({1, 16384, 16384}, 8);
  for (int first = 0; first + 64 <= order.count(); first += 64) {
    std::set<int> rows, columns;
    for (int index = first; index < first + 64; ++index) {
      rows.insert(order[index].row);
      columns.insert(order[index].column);
    }
    CHECK(rows.size() == 8 && columns.size() == 8);
  }
}

void the_raster_reaches_the_largest_sizes() {
  using Order = scheduler::Raster<Shape<64, 64>>;
  const int largest = static_cast<int>(kMaxExtent);
  for (const Extent output : {Extent{1, largest, 1}, Extent{1, 1, largest}, Extent{largest, 1, 1}}) {
    CHECK(Order::can_number(output));
    const Order order(output, 32);
    const Position last = order[order.count() - 1];
    CHECK(last.batch == output.batch - 1 && last.row + 64 >= output.rows && last.column + 64 >= output.columns);
  }
  CHECK(!Order::can_number({1, largest, largest}) && !Order::can_number({largest, 65, 1}));
}

void a_divisor_is_exact() {
  constexpr unsigned kMost = INT32_MAX;
  for (const unsigned value : {1U, 2U, 3U, 7U, 641U, 65535U, 65536U, 65537U, (1U << 30) + 1, kMost - 1, kMost}) {
    const unsigned last = kMost / value * value;
    for (const unsigned number : {0U, 1U, value - 1, value, last - 1, last, kMost / 2, kMost}) {
      unsigned remainder = number;
      CHECK(scheduler::Divisor(value).divide(remainder) == number / value && remainder == number % value);
    }
  }
}

void shares_of_k_cover_it_once_and_evenly() {
  for (int count = 0; count < 40; ++count) {
    for (int parts = 1; parts < 10; ++parts) {
      int next = 7;
      for (int part = 0; part < parts; ++part) {
        const scheduler::KRange share = scheduler::KRange{7, count}.part(part, parts);
        CHECK(share.first == next && share.count >= count / parts && share.count <= ceil_div(count, parts));
        next += share.count;
      }
      CHECK(next == 7 + count);
    }
  }
}

void a_pipeline_state_skips_as_it_advances() {
  mainloop::PipelineState skipping, advancing;
  for (int count = 0; count < 40; ++count) {
    skipping.skip(count, 5);
    for (int i = 0; i < count; ++i) advancing.advance(5);
    CHECK(skipping.stage == advancing.stage && skipping.parity == advancing.parity);
  }
}

void an_epilogue_knows_its_operands_and_whether_tma_can_move_them() {
  using Operands = epilogue::RowScaled::Operands;
  const auto inputs_before = []<class Operand>(const Operand&) {
    return Operands::count<Operand>(epilogue::OperandKind::TileInput);
  };
  CHECK(Operands::count(epilogue::OperandKind::TileInput) == 2 &&
        Operands::count(epilogue::OperandKind::PerColumn) == 2);
  CHECK(inputs_before(epilogue::RowScaled().residual) == 1);

  alignas(16) static char memory[32];
  const Matrix tile{.data = memory, .type = DataType::BFloat16, .row_stride = 64, .column_stride = 1};
  const auto can_use_tma = [](const auto& any, int columns = 64) {
    return epilogue::can_use_tma(any, {1, 8, columns}, DataType::BFloat16);
  };
  epilogue::Linear<> linear{.bias = tile, .c = tile, .residual = tile, .output = tile};
  CHECK(can_use_tma(linear) && !can_use_tma(linear, 63) && linear.bias.row_stride == 0);
  CHECK(epilogue::transposed(linear).bias.row_stride == 1 && !can_use_tma(epilogue::transposed(linear)));
  linear.residual.data = memory + 2;
  CHECK(!can_use_tma(linear));
  CHECK(!can_use_tma(epilogue::ActivationBackward<true>{.gate = tile, .grad_gate = tile, .grad_up = tile}));
}

void a_cached_plan_is_the_one_that_the_planner_would_make() {
  const auto kernel = [](int tile) {
    return plan::Kernel{.arch = Arch::Sm80,
                        .type = DataType::Float16,
                        .results = DataType::Float16,
                        .epilogue = "linear",
                        .tile_m = tile,
                        .tile_n = tile,
                        .tile_k = 64,
                        .output_columns = tile,
                        .stages = 3,
                        .rate = 1024,
                        .shared_bytes = 1024,
                        .can_split_in_workspace = true};
  };
  const plan::Kernel kernels[] = {kernel(64), kernel(128)};
  const plan::Target build[] = {{.capability = 80, .is_ptx = false}};
  alignas(16) static char memory[64];
  plan::PlanCache cache;
  std::set<std::tuple<const plan::Kernel*, int, bool>> seen;
  for (int i = 0; i < 2000; ++i) {
    const int size = 64 << std::rand() % 2 * 6, k = 1 << 16;
    const Matrix a{
        .data = memory + std::rand() % 3 * 8, .type = DataType::Float16, .row_stride = k, .column_stride = 1};
    const Problem problem{.m = size, .n = size, .k = k, .a = a, .b = a};
    const plan::EpilogueSummary epilogue{.name = "linear", .results = a.type, .extra_tiles = std::rand() % 2};
    const plan::Machine machine{.device = {80, 54 << std::rand() % 2, 1 << 16}, .build = build, .kernels = kernels};
    const plan::Request request{.arch = Arch::Sm80, .allows_split_k = std::rand() % 2 == 0};
    const plan::Plan got = cache.choose(problem, epilogue, machine, request).first;
    const plan::Plan want = plan::choose(problem, epilogue, machine, request);
    CHECK(got.kernel == want.kernel && got.split_k == want.split_k && got.realigns == want.realigns);
    seen.emplace(want.kernel, want.split_k.workspace, want.realigns[0]);
  }
  CHECK(seen.size() >= 8);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double exactly(Activation activation, double x) {
  switch (activation) {
    case Activation::None: return x;
    case Activation::Relu: return std::max(x, 0.0);
    case Activation::Relu2: return std::pow(std::max(x, 0.0), 2);
    case Activation::Gelu: return x * std::erfc(-x / std::sqrt(2.0)) / 2;
    case Activation::GeluTanh: return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::QuickGelu: return x * sigmoid(1.702 * x);
    case Activation::Silu: return x * sigmoid(x);
    case Activation::Sigmoid: return sigmoid(x);
    case Activation::Tanh: return std::tanh(x);
  }
  return NAN;
}

template <class Check>
void for_each_activation(Check check) {
  for (std::size_t code = 0; code < kActivationNames.size(); ++code) {
    const auto activation = static_cast<Activation>(code);
    std::printf("%s\n", name_of(activation).data());
    epilogue::with_activation<epilogue::FastMath>(activation, [&](auto functor) { check(activation, functor); });
  }
}

void activations_and_derivatives_are_within_their_stated_error() {
  for_each_activation([](Activation activation, auto functor) {
    for (float x = -30.0003F; x < 30; x += 0.001F) {
      const double value = exactly(activation, x), step = 1e-6;
      const double slope = (exactly(activation, x + step) - exactly(activation, x - step)) / (2 * step);
      CHECK(std::abs(functor.forward(x) - value) <= 1e-6 + 3e-7 * std::abs(value));
      CHECK(std::abs(functor.backward(x, 1) - slope) <= 3e-6 + 3e-7 * std::abs(slope));
    }
  });
}

void exact_activations_have_fp64s_accuracy() {
  for (std::size_t code = 0; code < kActivationNames.size(); ++code) {
    const auto activation = static_cast<Activation>(code);
    epilogue::with_activation<epilogue::ExactMath<double>>(activation, [&](auto functor) {
      for (double x = -9.003; x < 9; x += 0.01) {
        const double slope = (exactly(activation, x + 1e-6) - exactly(activation, x - 1e-6)) / 2e-6;
        CHECK(std::abs(functor.forward(x) - exactly(activation, x)) < 2e-14 &&
              std::abs(functor.backward(x, 1) - slope) < 1e-7);
      }
    });
  }
}

void the_wmma_iterator_derives_its_counts_from_the_shapes() {
  using Iterator = epilogue::WmmaIterator<Shape<64, 32>, Shape<16, 16, 16>, Float16>;
  CHECK(Iterator::InstructionCount::kM == 4 && Iterator::InstructionCount::kN == 2 && Iterator::kIterations == 4);
  CHECK(Iterator::kElementsPerAccess == 2 && Iterator::kFragmentsPerAccess == 1 && Iterator::kRowsPerIteration == 16);
  using Narrow = epilogue::WmmaIterator<Shape<32, 16>, Shape<8, 8, 4>, double, MatrixLayout::ColumnMajor>;
  CHECK(Narrow::kIterations == 4 && Narrow::Fragment::kValues == 4 && Narrow::position({}, 3).row == 24);
  CHECK((Narrow::scratch_index(7, 15) + 1) * sizeof(double) <= Narrow::kScratchBytes &&
        Narrow::scratch_index(1, 0) == 1);
}

void activations_keep_their_relative_accuracy_near_zero() {
  for_each_activation([](Activation activation, auto functor) {
    for (float size = 1e-12F; size < 1; size *= 1.01F) {
      for (const float x : {size, -size}) {
        CHECK(std::abs(functor.forward(x) - exactly(activation, x)) <= 5e-5 * std::abs(exactly(activation, x)));
      }
    }
  });
}

void activations_pass_nan_and_survive_large_arguments() {
  for_each_activation([](Activation activation, auto functor) {
    CHECK(std::isnan(functor.forward(NAN)));
    CHECK(functor.forward(INFINITY) == static_cast<float>(exactly(activation, INFINITY)));
    for (const float x : {-1e4F, 1e4F, -1e15F, 1e15F}) {
      CHECK(functor.forward(x) == static_cast<float>(exactly(activation, x)) && std::isfinite(functor.backward(x, 1)));
    }
  });
}

#define TEST(...) {#__VA_ARGS__, __VA_ARGS__}

const std::map<std::string, void (*)()> kTests = {
    TEST(swizzle_spreads_a_column_over_all_banks<64>),
    TEST(swizzle_spreads_a_column_over_all_banks<128>),
    TEST(swizzle_matches_the_hardware_patterns),
    TEST(layout_gives_each_element_its_own_place<OperandLayout<192, Major::K>>),
    TEST(layout_gives_each_element_its_own_place<OperandLayout<192, Major::MN>>),
    TEST(layout_gives_each_element_its_own_place<OperandLayout<96, Major::MN>>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::K, 32, 1>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::K, 32, 2>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::K, 64, 1>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::K, 64, 2>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::MN, 32, 1>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::MN, 32, 2>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::MN, 64, 1>),
    TEST(ldmatrix_delivers_the_instructions_fragments<Major::MN, 64, 2>),
    TEST(the_iterator_finds_every_element_where_it_belongs<2, 192, 64, 32>),
    TEST(the_iterator_finds_every_element_where_it_belongs<1, 256, 64, 64>),
    TEST(the_iterator_finds_every_element_where_it_belongs<4, 64, 16, 64>),
    TEST(interleaved_warps_cover_their_tile_once),
    TEST(a_capability_gets_the_newest_architecture_that_it_reaches),
    TEST(groups_of_rows_cover_each_output_once_with_their_own_weight<1, 1>),
    TEST(groups_of_rows_cover_each_output_once_with_their_own_weight<2, 1>),
    TEST(groups_of_rows_cover_each_output_once_with_their_own_weight<1, 2>),
    TEST(groups_of_k_give_each_tile_its_own_terms),
    TEST(the_raster_visits_every_tile_once),
    TEST(the_raster_keeps_a_wave_compact),
    TEST(the_raster_reaches_the_largest_sizes),
    TEST(an_epilogue_knows_its_operands_and_whether_tma_can_move_them),
    TEST(a_cached_plan_is_the_one_that_the_planner_would_make),
    TEST(a_divisor_is_exact),
    TEST(shares_of_k_cover_it_once_and_evenly),
    TEST(a_pipeline_state_skips_as_it_advances),
    TEST(activations_and_derivatives_are_within_their_stated_error),
    TEST(exact_activations_have_fp64s_accuracy),
    TEST(the_wmma_iterator_derives_its_counts_from_the_shapes),
    TEST(activations_keep_their_relative_accuracy_near_zero),
    TEST(activations_pass_nan_and_survive_large_arguments),
};

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) return kTests.at(arguments[1])(), 0;
  for (const auto& [name, test] : kTests) std::puts(name.c_str());
}
