// What each optimizer does to one chunk of a row, for the RULE that the module is compiled for.
#pragma once
#include "chunk.h"

constexpr bool IS_ADAM = RULE == ADAM || RULE == PARTIAL_ROWWISE_ADAM;
// Whether a row has one second moment, and not one for each column.
constexpr bool IS_ROWWISE = RULE == ROWWISE_ADAGRAD || RULE == REGULARIZED_ADAGRAD || RULE == PARTIAL_ROWWISE_ADAM;

constexpr float LARGEST_FLOAT = 3.40282347e38f;

// Holds a value to plus or minus `limit`. NaN becomes 0.
DEVICE float saturate_to(float value, float limit) { return value != value ? 0 : fminf(fmaxf(value, -limit), limit); }

DEVICE float4 saturate_to(float4 chunk, float limit) {
  return make_float4(saturate_to(chunk.x, limit), saturate_to(chunk.y, limit), saturate_to(chunk.z, limit), saturate_to(chunk.w, limit));
}

// hotrow-backend's `Update` says what is held to these limits.
DEVICE float gradient_limit() { return RULE == SGD ? LARGEST_FLOAT : __uint_as_float(SQUARED_LIMIT_BITS); }
constexpr float LARGEST_WEIGHT = ENCODING == FORMAT_F32 ? LARGEST_FLOAT : ENCODING == FORMAT_F16 ? 65504.0f : 3.38953139e38f;

// 1 - beta^steps, built from such differences so that a beta near 1 loses nothing.
DEVICE float bias_after(float beta, u64 steps) {
  float bias = 0;
  for (float doubled = 1 - beta; steps != 0; steps >>= 1, doubled *= 2 - doubled)
    if (steps & 1) bias += doubled * (1 - bias);
  return bias;
}

// A chunk's weights, gradient, and first and second moments, as far as the rule has them.
struct Piece { float4 weights, gradient, first, second; };

// Where a row's second moments start in its state.
DEVICE u32 second_start(u32 width) { return IS_ADAM ? width : 0; }

DEVICE void load_moments(Piece& piece, const float* state, u32 column, u32 width) {
  if (IS_ADAM) piece.first = load_chunk(state + column, width - column, width % 4 == 0);
  if (RULE != SGD && !IS_ROWWISE) piece.second = load_chunk(state + second_start(width) + column, width - column, width % 4 == 0);
}

DEVICE void store_moments(const Piece& piece, float* state, u32 column, u32 width) {
  if (IS_ADAM) store_chunk(state + column, piece.first, width - column, width % 4 == 0);
  if (RULE != SGD && !IS_ROWWISE) store_chunk(state + second_start(width) + column, piece.second, width - column, width % 4 == 0);
}

// Adds a squared gradient to a second moment. Returns what the step is divided by.
DEVICE float add_square(const Rule& rule, float correction, float& second, float square) {
  second = IS_ADAM ? fmaf(rule.beta2, second, (1 - rule.beta2) * square) : fminf(second + square, LARGEST_FLOAT);
  return sqrtf(IS_ADAM ? second * correction : second) + rule.epsilon;
}

// A weight keeps `keep` of itself, and moves by `gain` times its gradient or first moment. A row-wise divisor is
// part of the gain.
struct Factors { float keep, gain, correction; };

DEVICE void apply_one(const Rule& rule, Factors factors, float& weight, float gradient, float& first, float& second) {
  float direction = gradient;
  if (IS_ADAM) direction = first = fmaf(rule.beta1, first, (1 - rule.beta1) * gradient);
  if (RULE != SGD && !IS_ROWWISE) direction /= add_square(rule, factors.correction, second, gradient * gradient);
  weight = fmaf(-factors.gain, direction, IS_ADAM || RULE == REGULARIZED_ADAGRAD ? factors.keep * weight : weight);
}

DEVICE Piece apply(const Rule& rule, Factors factors, Piece piece) {
  apply_one(rule, factors, piece.weights.x, piece.gradient.x, piece.first.x, piece.second.x);
  apply_one(rule, factors, piece.weights.y, piece.gradient.y, piece.first.y, piece.second.y);
  apply_one(rule, factors, piece.weights.z, piece.gradient.z, piece.first.z, piece.second.z);
  apply_one(rule, factors, piece.weights.w, piece.gradient.w, piece.first.w, piece.second.w);
  return piece;
}
