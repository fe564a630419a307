// Sends each call of a driver's double to a Python callback, in doubles.py.

#pragma once

#include <cstdint>

namespace {

int (*answer)(const char* name, const uintptr_t* arguments, int count);

template <typename... Arguments>
int Forward(const char* name, Arguments... arguments) {
  const uintptr_t values[] = {(uintptr_t)arguments..., 0};
  return answer(name, values, sizeof...(arguments));
}

}  // namespace

extern "C" void SetAnswer(decltype(answer) callback) { answer = callback; }
