// Lets many threads add to a few of a map's counters. A block first sums each counter's additions in a cell of shared
// memory, since additions to one global word take turns. Every thread must call `start_tallies` and `end_tallies`.
#pragma once
#include "common.h"

constexpr u32 TALLY_TRIES = 4;

struct Tallies { u32 counters[BLOCK], sums[BLOCK]; };
// A place in the queue for a counter. With no cell, `rank` is the counter's value before the addition.
struct Ticket { u32 cell, rank; };

DEVICE void start_tallies(Tallies& tallies) {
  __syncthreads();
  tallies.counters[threadIdx.x] = NONE;
  tallies.sums[threadIdx.x] = 0;
  __syncthreads();
}

// Adds one to a counter.
DEVICE Ticket tally(Tallies& tallies, u64* counters, u32 counter) {
  for (u32 attempt = 0; attempt < TALLY_TRIES; attempt++) {
    u32 cell = (mix(counter) + attempt) % BLOCK, found = *static_cast<volatile u32*>(&tallies.counters[cell]);
    if (found == NONE) found = atomicCAS(&tallies.counters[cell], NONE, counter);
    if (found == NONE || found == counter) return {cell, atomicAdd(&tallies.sums[cell], 1u)};
  }
  return {NONE, u32(atomicAdd(&counters[counter], 1ull))};
}

DEVICE void end_tallies(Tallies& tallies, u64* counters) {
  __syncthreads();
  u32 counter = tallies.counters[threadIdx.x];
  if (counter != NONE) tallies.sums[threadIdx.x] = u32(atomicAdd(&counters[counter], u64(tallies.sums[threadIdx.x])));
  __syncthreads();
}

// After `end_tallies`: the counter's value before the ticket's addition, which no other ticket shares.
DEVICE u32 number_of(const Tallies& tallies, Ticket ticket) { return ticket.rank + (ticket.cell == NONE ? 0 : tallies.sums[ticket.cell]); }
