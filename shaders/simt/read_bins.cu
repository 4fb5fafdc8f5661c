// Prepares the arrays of own_counts.h for a large batch, as hotrow's ops/calibration/edges.rs does on the host.
//
// read_bins: one thread per bin. Reads its counts, and any boundary above it; writes its rate and edge. Reports a bad
//   count or boundary.
// guide_to_edges: one thread per interval. Reads the edges; writes the interval's entry of the guide.
#include "own_counts.h"

// Maps integers to floats in the same order, so that a binary search can run over all floats.
DEVICE float from_ordinal(i64 ordinal) { return __uint_as_float(ordinal < 0 ? u32(-ordinal) | 1u << 31 : u32(ordinal)); }

// The largest shifted logit whose probability is not above `boundary`.
DEVICE float edge_at(double boundary) {
  i64 above = __float_as_uint(float(LOGIT_LIMIT)) + 1, below = -above;
  while (above - below > 1) {
    i64 middle = below + (above - below) / 2;
    if (exact_probability(from_ordinal(middle)) > boundary) above = middle; else below = middle;
  }
  return from_ordinal(below);
}

KERNEL(read_bins, ReadParams) {
  check_own(p.own, p.binning, p.fault);
  FOR_EACH(bin, 0, p.count) {
    p.rates[bin] = own_rate(p.own, bin);
    if (p.own.boundaries && bin + 1 < p.binning.bins) p.edges[bin] = edge_at(p.own.boundaries[bin]);
  }
}

KERNEL(guide_to_edges, ReadParams) {
  u32 count = p.binning.bins - 1, *guide = reinterpret_cast<u32*>(p.edges + count);
  auto interval_of = [&](u32 edge) {
    return index_of(truncf(p.edges[edge] * p.binning.scale) - p.binning.origin, p.binning.intervals - 1);
  };
  FOR_EACH(interval, 0, p.binning.intervals) {
    u32 first = partition_point(0, count, [&](u32 edge) { return interval_of(edge) < interval; });
    u32 end = partition_point(first, min(count, first + GUIDE_FULL), [&](u32 edge) { return interval_of(edge) <= interval; });
    guide[interval] = first | (end - first) << GUIDE_SHIFT;
  }
}
