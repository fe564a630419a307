// What the XLA handlers share. They trust nothing: every attribute and buffer size is checked.
//
// A handler reads its attributes once, when the program is loaded, and returns what runs each time.
// Reading them can take longer than a short product does, once weights have flushed the caches.

#pragma once

#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "cpu/dispatch.h"

namespace ffi = xla::ffi;

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(mxmma::cpu::Element, ffi::StructMember<int32_t>("bits"),
                                      ffi::StructMember<int32_t>("exponent_bits"),
                                      ffi::StructMember<int32_t>("min_count"),
                                      ffi::StructMember<int32_t>("max_count"));

namespace mxmma::cpu {

using Integers = ffi::Span<const int64_t>;
using Factors = std::initializer_list<int64_t>;
using Table = ffi::Span<const float>;

[[noreturn]] inline void Refuse(const std::string& message) {
  throw std::invalid_argument(message);
}

inline void Require(bool condition, const char* message) {
  if (!condition) Refuse(message);
}

template <typename T>
T Checked(ffi::ErrorOr<T> value) {
  if (value.has_error()) Refuse(value.error().message());
  return std::move(*value);
}

// Which of a call's buffers is meant. By default none is, and its address is null.
struct Slot {
  int position = -1;

  explicit operator bool() const { return position >= 0; }
};

// Where one execution's buffers lie.
struct Addresses {
  uint8_t* operator[](Slot slot) const {
    return slot ? static_cast<uint8_t*>(all[slot.position]) : nullptr;
  }

  std::vector<void*> all;
};

// A call before it has any data. It hands out its buffers by name, each to a kernel that says how
// much of it it will touch.
class Call {
 public:
  Call(ffi::Dictionary attributes, const std::vector<Buffer>& listed)
      : attributes_(attributes), listed_(listed), is_taken_(listed.size()) {}

  template <typename T>
  T Attribute(std::string_view name) const {
    return Checked(attributes_.get<T>(name));
  }

  bool Has(std::string_view name) const { return static_cast<bool>(Find(name)); }
  Slot Input(std::string_view name, Factors bytes) { return Take(name, false, bytes); }
  Slot Output(std::string_view name, Factors bytes) { return Take(name, true, bytes); }

  // A buffer that no kernel took is part of a problem that we would compute wrongly.
  void RequireAllTaken() const {
    for (size_t i = 0; i < listed_.size(); ++i) {
      if (!is_taken_[i]) Refuse("no kernel takes " + listed_[i].name);
    }
  }

 private:
  Slot Find(std::string_view name) const {
    for (size_t i = 0; i < listed_.size(); ++i) {
      if (listed_[i].name == name) return {static_cast<int>(i)};
    }
    return {};
  }

  Slot Take(std::string_view name, bool is_output, Factors factors) {
    const Slot slot = Find(name);
    if (!slot || listed_[slot.position].is_output != is_output) {
      Refuse(std::string(name) + " is missing");
    }
    int64_t bytes = 1;
    for (int64_t factor : factors) {
      Require(!__builtin_mul_overflow(bytes, factor, &bytes), "the sizes overflow");
    }
    if (const int64_t listed = listed_[slot.position].bytes; listed != bytes) {
      Refuse(std::string(name) + " has " + std::to_string(listed) + " bytes; expected " +
             std::to_string(bytes));
    }
    is_taken_[slot.position] = true;
    return slot;
  }

  ffi::Dictionary attributes_;
  const std::vector<Buffer>& listed_;
  std::vector<bool> is_taken_;
};

// It may use as many threads as XLA does.
using Execution = std::function<void(const Addresses& at, int64_t threads)>;

inline const InstructionSet& FindInstructionSet(const Call& call) {
  const auto name = call.Attribute<std::string_view>("instruction_set");
  for (const InstructionSet* set : InstructionSets()) {
    if (name == set->name) return *set;
  }
  Refuse("this processor cannot run the " + std::string(name) + " kernels");
}

inline bool IsWideFloat(Element type) {
  return (type.bits == 32 && type.exponent_bits == 8) ||
         (type.bits == 16 && (type.exponent_bits == 8 || type.exponent_bits == 5));
}

inline bool IsNarrow(Element type) {
  if (type.is_integer()) return type.bits == 4 || type.bits == 8;
  return (type.bits == 4 || type.bits == 6 || type.bits == 8) && type.exponent_bits > 0 &&
         type.exponent_bits <= Min(5, type.bits - 1);
}

Rounding ReadRounding(const Call& call, const std::string& name);

Execution PrepareMatmul(Call& call);
Execution PreparePeaks(Call& call);
Execution PrepareQuantize(Call& call);

}  // namespace mxmma::cpu
