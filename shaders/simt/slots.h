// Finds a slot's weights and state. A group's slots are its main ones, then the near and the far overflow slots.
#pragma once
#include "common.h"

DEVICE u32* weights_of(const SlotsView& slots, Slot slot) {
  if (slot < slots.first_near) return slots.weights + u64(slot) * slots.pitch;
  if (slot < slots.first_far) return slots.near_weights + u64(slot - slots.first_near) * slots.pitch;
  return slots.far_weights + u64(slot - slots.first_far) * slots.far_pitch;
}

DEVICE float* state_of(const SlotsView& slots, Slot slot) {
  if (slot < slots.first_near) return slots.state + u64(slot) * slots.state_pitch;
  if (slot < slots.first_far) return slots.near_state + u64(slot - slots.first_near) * slots.state_pitch;
  return slots.far_state + u64(slot - slots.first_far) * slots.far_state_pitch;
}
