// The run-time vocabulary of the library. Exported programs store the values of Activation, Arch, OpClass and
// Packing, so a value is never changed or reused.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace warpgemm {

enum class Activation : std::uint8_t { None, Relu, Relu2, Gelu, GeluTanh, QuickGelu, Silu, Sigmoid, Tanh };

// Indexed by Activation.
inline constexpr std::array<std::string_view, 9> kActivationNames = {
    "none", "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid", "tanh"};

// The family of instructions that multiplies.
enum class OpClass : std::uint8_t { Simt, TensorOp, WmmaTensorOp, SparseTensorOp };

// Indexed by OpClass.
inline constexpr std::array<std::string_view, 4> kOpClassNames = {"Simt", "TensorOp", "WmmaTensorOp", "SparseTensorOp"};

// An architecture; its value is its lowest compute capability, as 10 * major + minor.
enum class Arch : std::uint8_t {
  Sm50 = 50,
  Sm60 = 60,
  Sm61 = 61,
  Sm70 = 70,
  Sm72 = 72,
  Sm75 = 75,
  Sm80 = 80,
  Sm86 = 86,
  Sm89 = 89,
  Sm90 = 90,
  Sm100 = 100,
  Sm120 = 120,
};

enum class DataType : std::uint8_t { Float16, BFloat16, Float32, Float64, Int8, Int32, Int64, Float8E4M3, Float8E5M2 };

// Indexed by DataType.
inline constexpr std::array<std::string_view, 9> kDataTypeNames = {"fp16",  "bf16",  "fp32", "fp64", "int8",
                                                                   "int32", "int64", "e4m3", "e5m2"};

constexpr int size_of(DataType type) {
  return std::array{2, 2, 4, 8, 1, 4, 8, 1, 1}.at(static_cast<std::size_t>(type));
}

constexpr std::string_view name_of(Activation value) { return kActivationNames.at(static_cast<std::size_t>(value)); }
constexpr std::string_view name_of(OpClass value) { return kOpClassNames.at(static_cast<std::size_t>(value)); }
constexpr std::string_view name_of(DataType value) { return kDataTypeNames.at(static_cast<std::size_t>(value)); }

enum class MatrixLayout : std::uint8_t { RowMajor, ColumnMajor };

// Which of an operand's two dimensions is contiguous in memory: K, or the other one (M for A, N for B).
enum class Major : std::uint8_t { K, MN };

// How a weight is stored, where the main loop must know. core/packing.h gives the formats.
enum class Packing : std::uint8_t { None, Sparse, Int8, Int4, Int8Groups, Float8Blocks };

// Indexed by Packing.
inline constexpr std::array<std::string_view, 6> kPackingNames = {
    "dense", "sparse", "int8_weight", "int4_weight", "int8_grouped_weight", "fp8_block"};

constexpr std::string_view name_of(Packing value) { return kPackingNames.at(static_cast<std::size_t>(value)); }

// How a Hopper block's consumer warpgroups divide its work.
enum class Schedule : std::uint8_t {
  Cooperative,  // each takes some rows of every tile: tiles can be largest, but tensor cores idle during the epilogue
  PingPong,     // two take alternate tiles: the epilogue of one overlaps the main loop of the other
};

}  // namespace warpgemm
