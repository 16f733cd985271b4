// The entropy coder, a vector of lanes at a time. It reads and writes the same words as the scalar one.

inline constexpr size_t kVectorsPerStep = rans::kLanes / kWidth;
using LaneStates = std::array<IntVector, kVectorsPerStep>;

// Gives the first of `words` to the first lane of the mask, the second to the second, and so on.
HWY_INLINE IntVector Deal(IntVector words, hn::Mask<Ints> mask) {
#if HWY_TARGET == HWY_AVX3
  return IntVector{_mm512_maskz_expand_epi32(mask.raw, words.raw)};
#else
  static constexpr auto kRanks = [] {
    std::array<std::array<int32_t, kWidth>, 1 << kWidth> ranks{};
    for (uint32_t bits = 0; bits < ranks.size(); ++bits) {
      for (uint32_t lane = 0; lane < kWidth; ++lane) ranks[bits][lane] = std::popcount(bits & ((1U << lane) - 1));
    }
    return ranks;
  }();
  return hn::TableLookupLanes(words, hn::SetTableIndices(Ints(), kRanks[LaneBits(Ints(), mask)].data()));
#endif
}

HWY_INLINE IntVector TablesOf(const rans::Row& row, size_t index) {
  return hn::Clamp(Get(row.tables + index) + Splat(row.table_offset), Splat(0), Splat(row.last_table));
}

// Looks up the symbols at `index`, and sets aside those that need the escape, last lane first.
HWY_INLINE IntVector EntriesOf(const int32_t* by_letter, const rans::Row& row, size_t index,
                               std::vector<int16_t>& escapes) {
  static_assert(rans::kLetters == 1 << 8 && rans::kEscapeLetter == 0);
  const IntVector table = hn::ShiftLeft<8>(TablesOf(row, index));
  const IntVector value = Get(row.symbols + index) + Splat(rans::kZeroLetter);
  const IntVector letter = hn::IfThenElseZero(hn::Eq(HighBits<8>(value), Splat(0)), value);
  const IntVector entry = hn::GatherIndex(Ints(), by_letter, table + letter);
  const auto escaped = hn::Or(hn::Eq(letter, Splat(0)), hn::Eq(entry & Splat(0xFFFF), Splat(0)));
  if (HWY_LIKELY(hn::AllFalse(Ints(), escaped))) return entry;

  const uint32_t bits = LaneBits(Ints(), escaped);
  for (size_t lane = kWidth; lane-- > 0;) {
    if ((bits >> lane & 1) != 0) escapes.push_back(row.symbols[index + lane]);
  }
  return hn::IfThenElse(escaped, hn::GatherIndex(Ints(), by_letter, table), entry);
}

// state / frequency * kSlots + state % frequency. The quotient is below 2^19, so in floats it is off by one at most.
HWY_INLINE IntVector Spread(IntVector state, IntVector frequency) {
  IntVector quotient = ToInts(ToFloats(state) / ToFloats(frequency));
  const IntVector remainder = state - quotient * frequency;
  quotient += hn::VecFromMask(Ints(), hn::Lt(remainder, Splat(0))) -
              hn::VecFromMask(Ints(), hn::Gt(remainder, frequency - Splat(1)));
  return state + quotient * (Splat(int32_t{rans::kSlots}) - frequency);
}

inline rans::Stream EncodeSymbols(const rans::Tables& tables, std::span<const rans::Row> rows) {
  size_t capacity = kWidth;
  for (const rans::Row& row : rows) capacity += row.count;
  thread_local MatrixBuffer<int32_t> buffer;
  int32_t* const first_word = buffer.Shape(1, capacity).data;
  int32_t* next_word = first_word;

  rans::Stream stream;
  LaneStates states;
  states.fill(Splat(int32_t{rans::kLowestState}));
  for (size_t remaining = rows.size(); remaining-- > 0;) {
    const rans::Row row = rows[remaining];
    for (size_t step_end = row.count; step_end > 0; step_end -= rans::kLanes) {
      for (size_t part = kVectorsPerStep; part-- > 0;) {
        const IntVector entry =
            EntriesOf(tables.by_letter(), row, step_end - rans::kLanes + part * kWidth, stream.escapes);
        const IntVector frequency = entry & Splat(0xFFFF);
        const IntVector state = states[part];
        const auto emits = hn::Gt(HighBits<rans::kEmitShift>(state), frequency - Splat(1));
        // Last lane first, like everything else here; the words are turned round at the end.
        const auto reversed_emits = hn::MaskFromVec(hn::Reverse(Ints(), hn::VecFromMask(Ints(), emits)));
        Put(hn::Compress(hn::Reverse(Ints(), state), reversed_emits), next_word);
        next_word += hn::CountTrue(Ints(), emits);
        states[part] =
            Spread(hn::IfThenElse(emits, HighBits<rans::kWordBits>(state), state), frequency) + HighBits<16>(entry);
      }
    }
  }
  for (size_t part = 0; part < kVectorsPerStep; ++part) {
    hn::StoreU(hn::BitCast(Unsigneds(), states[part]), Unsigneds(), stream.states.data() + part * kWidth);
  }
  stream.words.resize(static_cast<size_t>(next_word - first_word));
  for (uint16_t& word : stream.words) word = static_cast<uint16_t>(*--next_word);
  std::ranges::reverse(stream.escapes);
  return stream;
}

inline void DecodeSymbols(const rans::Tables& tables, rans::Cursor& cursor, std::span<const rans::Row> rows) {
  const int32_t* by_slot = tables.by_slot();
  const IntVector slot_mask = Splat(int32_t{rans::kSlots - 1});
  LaneStates states;
  for (size_t part = 0; part < kVectorsPerStep; ++part) {
    states[part] = hn::BitCast(Ints(), hn::LoadU(Unsigneds(), cursor.states() + part * kWidth));
  }
  for (const rans::Row row : rows) {
    for (size_t step = 0; step < row.count && !cursor.overran(); step += rans::kLanes) {
      const uint16_t* words = cursor.words();
      size_t taken = 0;
      for (size_t part = 0; part < kVectorsPerStep; ++part) {
        const size_t index = step + part * kWidth;
        const IntVector table = hn::ShiftLeft<rans::kPrecisionBits>(TablesOf(row, index));
        const IntVector entry = hn::GatherIndex(Ints(), by_slot, table + (states[part] & slot_mask));
        const IntVector state = HighBits<rans::kPrecisionBits>(states[part]) * ((entry & slot_mask) + Splat(1)) +
                                (HighBits<12>(entry) & slot_mask);
        const auto refills = hn::Lt(state, Splat(int32_t{rans::kLowestState}));
        states[part] =
            hn::IfThenElse(refills, hn::ShiftLeft<rans::kWordBits>(state) | Deal(Get(words + taken), refills), state);
        taken += hn::CountTrue(Ints(), refills);

        const IntVector letter = HighBits<24>(entry);
        Put(letter - Splat(rans::kZeroLetter), row.symbols + index);
        for (uint32_t bits = LaneBits(Ints(), hn::Eq(letter, Splat(rans::kEscapeLetter))); bits != 0;
             bits &= bits - 1) {
          row.symbols[index + static_cast<size_t>(std::countr_zero(bits))] = cursor.TakeEscape();
        }
      }
      cursor.SkipWords(taken);
    }
  }
  for (size_t part = 0; part < kVectorsPerStep; ++part) {
    hn::StoreU(hn::BitCast(Unsigneds(), states[part]), Unsigneds(), cursor.states() + part * kWidth);
  }
}
