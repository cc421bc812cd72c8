// Threads share out the pieces; the loops over channels are the vector code. They read the rule
// and their bound from local copies: a store might change a captured one, for all the compiler
// knows.
#include <algorithm>
#include <vector>

#include "segments/pieces.h"
#include "segments/rules.h"

namespace layerzoo {
namespace {

constexpr int64_t kStep = 1024;
constexpr int64_t kRowsAhead = 8;

// Calls body(item, piece, states) with a thread's own C states. Probes and short segments are
// shared out apart, since their costs differ.
template <typename State, typename Body>
void for_pieces(const Pieces& pieces, CpuRuntime& runtime, const Body& body) {
  const Segments& segments = pieces.segments;
  for (int64_t segment = -1; segment <= segments.count; ++segment) pieces.whole(segment);  // checks
  const auto share = [&](int64_t first, int64_t count) {
    const int64_t cost = (segments.rows / std::max<int64_t>(count, 1) + 1) * segments.channels;
    runtime.parallel_for(count, grain_for(cost), [&](int64_t begin, int64_t end) {
      std::vector<State> states(segments.channels);
      for (int64_t item = first + begin; item < first + end; ++item) {
        if (const Piece piece = pieces[item]; piece.exists) body(item, piece, states.data());
      }
    });
  };
  share(0, pieces.probes());
  share(pieces.probes(), segments.count + 2);
}

// The processor can't foresee where an order leads.
template <typename T>
void prefetch_ahead(const Segments& segments, int64_t position, const T* array) {
  if (!segments.order || position + kRowsAhead >= segments.rows) return;
  const T* row = array + segments.row(position + kRowsAhead) * segments.channels;
  const int64_t count = std::min<int64_t>(segments.channels, 256 / sizeof(T));
  for (int64_t c = 0; c < count; c += 64 / sizeof(T)) __builtin_prefetch(row + c);
}

template <typename Fold>
void fold(const Segments& segments, const Fold rule, CpuRuntime& runtime) {
  using State = typename Fold::State;
  const Pieces pieces{segments, kStep};
  const int64_t channels = segments.channels;
  const auto* values = static_cast<const typename Fold::Value*>(rule.task.values);
  State* partials = runtime.scratch<State>(pieces.probes() * channels);
  const auto finish = [=](const Piece& piece, const State* states) {
    const Fold local = rule;
    const int64_t channels = segments.channels, length = piece.length;
    const int64_t first = piece.segment * channels;
    for (int64_t c = 0; c < channels; ++c) local.template finish<1>(states + c, length, first + c);
  };
  for_pieces<State>(pieces, runtime, [=](int64_t item, const Piece& piece, State* own) {
    if (pieces.is_outside(piece)) return;
    const Fold local = rule;
    const int64_t channels = segments.channels;
    State* __restrict states = pieces.is_cut(piece) ? partials + item * channels : own;
    std::fill_n(states, channels, local.empty());
    for (int64_t position = piece.begin; position < piece.end; ++position) {
      prefetch_ahead(segments, position, values);
      const int64_t row = segments.row(position);
      const auto* __restrict source = values + row * channels;
      for (int64_t c = 0; c < channels; ++c) {
        states[c] = local.merge(states[c], local.of(source[c], row));
      }
    }
    if (!pieces.is_cut(piece)) finish(piece, states);
  });
  for (int64_t segment = 0; segment < segments.count && pieces.probes() > 0; ++segment) {
    const Piece whole = pieces.whole(segment);
    if (!pieces.is_cut(whole)) continue;
    State* states = partials + pieces.first_probe(whole) * channels;
    for (int64_t next = 1; next < whole.length / kStep; ++next) {
      for (int64_t c = 0; c < channels; ++c) {
        states[c] = rule.merge(states[c], states[next * channels + c]);
      }
    }
    finish(whole, states);
  }
}

template <typename Spread>
void spread(const Segments& segments, const Spread rule, CpuRuntime& runtime) {
  using State = typename Spread::State;
  const Pieces pieces{segments, kStep};
  for_pieces<State>(pieces, runtime, [=](int64_t, const Piece& piece, State* __restrict states) {
    const Spread local = rule;
    const int64_t channels = segments.channels;
    const bool is_outside = pieces.is_outside(piece);
    for (int64_t c = 0; c < channels && !is_outside && piece.length > 0; ++c) {
      states[c] = local.load(piece.length, piece.segment * channels + c);
    }
    for (int64_t position = piece.begin; position < piece.end; ++position) {
      prefetch_ahead(segments, position, local.results);
      const int64_t row = segments.row(position);
      auto* __restrict results = local.results + row * channels;
      if (is_outside) {
        std::fill_n(results, channels, 0.0f);
      } else if constexpr (Spread::kReadsValues) {
        const auto* source = local.values + row * channels;
        for (int64_t c = 0; c < channels; ++c) results[c] = local.make(states[c], source[c], row);
      } else {
        for (int64_t c = 0; c < channels; ++c) results[c] = local.make(states[c], 0, row);
      }
    }
  });
}

}  // namespace

LZ_DEFINE_SEGMENT_OPS(CpuRuntime)

}  // namespace layerzoo
