// ByteOps, a vector of bytes at a time. It shuffles and never gathers.

using Octets = hn::CappedTag<uint8_t, 64>;
using OctetVector = hn::Vec<Octets>;
inline constexpr size_t kOctets = hn::MaxLanes(Octets());

HWY_INLINE OctetVector SplatOctet(uint8_t value) { return hn::Set(Octets(), value); }
HWY_INLINE OctetVector GetOctets(const uint8_t* from) { return hn::LoadU(Octets(), from); }
HWY_INLINE void PutOctets(OctetVector values, uint8_t* to) { hn::StoreU(values, Octets(), to); }

// These go through a word, since Highway may touch eight bytes whatever the vector's size.
HWY_INLINE void PutPlane(hn::Mask<Octets> mask, uint8_t* plane, size_t index) {
  std::array<uint8_t, 8> bytes{};
  hn::StoreMaskBits(Octets(), mask, bytes.data());
  std::memcpy(plane + index / 8, bytes.data(), kOctets / 8);
}

HWY_INLINE hn::Mask<Octets> GetPlane(const uint8_t* plane, size_t index) {
  std::array<uint8_t, 8> bytes{};
  std::memcpy(bytes.data(), plane + index / 8, kOctets / 8);
  return hn::LoadMaskBits(Octets(), bytes.data());
}

HWY_INLINE OctetVector AppendBit(OctetVector values, hn::Mask<Octets> bit) {
  return values + values - hn::VecFromMask(Octets(), bit);
}

// Calls step(elements, index of the first of them) for vectors that cover the runs, each of which fills one at least.
template <size_t kBytes, typename Step>
HWY_INLINE void ForEachVector(std::span<const ElementRun> runs, Step step) {
  size_t first = 0;
  for (const ElementRun run : runs) {
    const size_t last = run.count - kOctets;
    for (size_t index = 0; index < last; index += kOctets) step(run.data + index * kBytes, first + index);
    step(run.data + last * kBytes, first + last);
    first += run.count;
  }
}

template <size_t kBytes>
void SplitVectors(std::span<const ElementRun> runs, size_t count, uint8_t* lows, uint8_t* tops) {
  ForEachVector<kBytes>(runs, [=](const uint8_t* from, size_t index) HWY_ATTR {
    std::array<OctetVector, kBytes> bytes;
    if constexpr (kBytes == 1) bytes[0] = GetOctets(from);
    if constexpr (kBytes == 2) hn::LoadInterleaved2(Octets(), from, bytes[0], bytes[1]);
    if constexpr (kBytes == 4) hn::LoadInterleaved4(Octets(), from, bytes[0], bytes[1], bytes[2], bytes[3]);
    for (size_t byte = 0; byte < kBytes; ++byte) {
      PutOctets((bytes[byte] + bytes[byte]) | hn::ShiftRight<7>(bytes[(byte + kBytes - 1) % kBytes]),
                (byte == kBytes - 1 ? tops : lows + byte * count) + index);
    }
  });
}

template <size_t kBytes>
void JoinVectors(const uint8_t* lows, const uint8_t* tops, size_t count, std::span<const ElementRun> runs) {
  ForEachVector<kBytes>(runs, [=](uint8_t* to, size_t index) HWY_ATTR {
    std::array<OctetVector, kBytes> rotated;
    std::array<OctetVector, kBytes> bytes;
    for (size_t byte = 0; byte < kBytes; ++byte) {
      rotated[byte] = GetOctets((byte == kBytes - 1 ? tops : lows + byte * count) + index);
    }
    for (size_t byte = 0; byte < kBytes; ++byte) {
      bytes[byte] = hn::ShiftRight<1>(rotated[byte]) | hn::ShiftLeft<7>(rotated[(byte + 1) % kBytes]);
    }
    if constexpr (kBytes == 1) PutOctets(bytes[0], to);
    if constexpr (kBytes == 2) hn::StoreInterleaved2(bytes[0], bytes[1], Octets(), to);
    if constexpr (kBytes == 4) hn::StoreInterleaved4(bytes[0], bytes[1], bytes[2], bytes[3], Octets(), to);
  });
}

// `table` is one of 16 bytes, and larger values stay as they are.
HWY_INLINE OctetVector Reorder(OctetVector table, OctetVector values) {
  const OctetVector low = values & SplatOctet(15);
  return hn::IfThenElse(hn::Eq(low, values), hn::TableLookupBytes(table, low), values);
}

// For each mask of eight lanes, the shuffle that packs its lanes together, and the one that deals them out again.
struct EscapeShuffles {
  static constexpr uint8_t kZero = 0x80;

  std::array<std::array<uint8_t, 8>, 256> pack{};
  std::array<std::array<uint8_t, 8>, 256> deal{};
};

inline constexpr EscapeShuffles kEscapeShuffles = [] {
  EscapeShuffles shuffles;
  for (size_t mask = 0; mask < shuffles.pack.size(); ++mask) {
    uint8_t taken = 0;
    for (uint8_t lane = 0; lane < 8; ++lane) {
      const bool escapes = (mask >> lane & 1) != 0;
      shuffles.deal[mask][lane] = escapes ? taken : EscapeShuffles::kZero;
      if (escapes) shuffles.pack[mask][taken++] = lane;
    }
  }
  return shuffles;
}();

using EightOctets = hn::FixedTag<uint8_t, 8>;

HWY_INLINE hn::Vec<EightOctets> Shuffled(const uint8_t* from, const std::array<uint8_t, 8>& shuffle) {
  return hn::TableLookupBytesOr0(hn::LoadU(EightOctets(), from), hn::LoadU(EightOctets(), shuffle.data()));
}

template <typename Word>
HWY_INLINE Word EscapesAt(const uint8_t* low_plane, const uint8_t* high_plane, size_t index) {
  Word low = 0;
  Word high = 0;
  std::memcpy(&low, low_plane + index / 8, sizeof(low));
  std::memcpy(&high, high_plane + index / 8, sizeof(high));
  return low & high;
}

class VectorisedBytes final : public ByteOps {
 public:
  void SplitElements(std::span<const ElementRun> runs, ElementCount size, uint8_t* lows, uint8_t* tops) const override {
    if (!FillVectors(runs)) {
      scalar::ReferenceByteOps().SplitElements(runs, size, lows, tops);
      return;
    }
    if (size.element_bytes == 1) SplitVectors<1>(runs, size.count, lows, tops);
    if (size.element_bytes == 2) SplitVectors<2>(runs, size.count, lows, tops);
    if (size.element_bytes == 4) SplitVectors<4>(runs, size.count, lows, tops);
  }

  void JoinElements(const uint8_t* lows, const uint8_t* tops, ElementCount size,
                    std::span<const ElementRun> runs) const override {
    if (!FillVectors(runs)) {
      scalar::ReferenceByteOps().JoinElements(lows, tops, size, runs);
      return;
    }
    if (size.element_bytes == 1) JoinVectors<1>(lows, tops, size.count, runs);
    if (size.element_bytes == 2) JoinVectors<2>(lows, tops, size.count, runs);
    if (size.element_bytes == 4) JoinVectors<4>(lows, tops, size.count, runs);
  }

  void PeelBits(uint8_t* values, PlanesOut planes) const override {
    for (size_t index = 0; index < Whole(planes.count); index += kOctets) {
      OctetVector rest = GetOctets(values + index);
      for (size_t plane = 0; plane < planes.planes; ++plane) {
        PutPlane(hn::TestBit(rest, SplatOctet(1)), planes.Plane(plane), index);
        rest = hn::ShiftRight<1>(rest);
      }
      PutOctets(rest, values + index);
    }
    scalar::PeelBits(values, Whole(planes.count), planes);
  }

  void RestoreBits(PlanesIn planes, uint8_t* values) const override {
    for (size_t index = 0; index < Whole(planes.count); index += kOctets) {
      OctetVector restored = GetOctets(values + index);
      for (size_t plane = planes.planes; plane-- > 0;)
        restored = AppendBit(restored, GetPlane(planes.Plane(plane), index));
      PutOctets(restored, values + index);
    }
    scalar::RestoreBits(planes, Whole(planes.count), values);
  }

  void ChooseReferences(MatrixView<const uint8_t> exponents, uint8_t* references) const override {
    constexpr size_t kRowsPerByteSum = UINT8_MAX / kDeepestExponent;
    for (size_t column = 0; column < exponents.columns; column += kOctets) {
      OctetVector largest = SplatOctet(0);
      for (size_t row = 0; row < exponents.rows; ++row)
        largest = hn::Max(largest, GetOctets(exponents.Row(row) + column));
      std::array<uint8_t, kOctets> lanes{};
      std::array<uint32_t, kOctets> depths{};
      for (size_t first = 0; first < exponents.rows; first += kRowsPerByteSum) {
        OctetVector sums = SplatOctet(0);
        for (size_t row = first; row < std::min(first + kRowsPerByteSum, exponents.rows); ++row) {
          sums += hn::Min(largest - GetOctets(exponents.Row(row) + column), SplatOctet(kDeepestExponent));
        }
        PutOctets(sums, lanes.data());
        for (size_t lane = 0; lane < kOctets; ++lane) depths[lane] += lanes[lane];
      }
      PutOctets(largest, lanes.data());
      for (size_t lane = 0; lane < std::min(kOctets, exponents.columns - column); ++lane) {
        references[column + lane] =
            static_cast<uint8_t>(lanes[lane] - depths[lane] / static_cast<uint32_t>(exponents.rows));
      }
    }
  }

  // In both of these a row's last vector runs into the next row, which then overwrites it.
  void Rank(MatrixView<const uint8_t> exponents, const uint8_t* references, uint8_t* ranks) const override {
    const OctetVector table = hn::LoadDup128(Octets(), exact::kRankOfDrop.data());
    for (size_t row = 0; row < exponents.rows; ++row, ranks += exponents.columns) {
      for (size_t column = 0; column < exponents.columns; column += kOctets) {
        const OctetVector ceiling = GetOctets(references + column) + SplatOctet(exact::kHeadroom);
        PutOctets(Reorder(table, ceiling - GetOctets(exponents.Row(row) + column)), ranks + column);
      }
    }
  }

  void Unrank(MatrixView<const uint8_t> ranks, const uint8_t* references, uint8_t* exponents) const override {
    const OctetVector table = hn::LoadDup128(Octets(), exact::kDropOfRank.data());
    for (size_t row = 0; row < ranks.rows; ++row, exponents += ranks.columns) {
      for (size_t column = 0; column < ranks.columns; column += kOctets) {
        const OctetVector ceiling = GetOctets(references + column) + SplatOctet(exact::kHeadroom);
        PutOctets(ceiling - Reorder(table, GetOctets(ranks.Row(row) + column)), exponents + column);
      }
    }
  }

  size_t PeelTier(const uint8_t* ranks, PlanesOut tier, uint8_t* rest, Lookahead& lookahead) const override {
    const size_t whole = Whole(tier.count);
    uint8_t* low = tier.Plane(0);
    uint8_t* high = tier.Plane(1);
    Lookahead ahead = lookahead;  // Stores of bytes may alias anything but a local.
    for (size_t index = 0; index < whole; index += kOctets) {
      const OctetVector codes = hn::Min(GetOctets(ranks + index), SplatOctet(exact::kEscape));
      PutPlane(hn::TestBit(codes, SplatOctet(1)), low, index);
      PutPlane(hn::TestBit(codes, SplatOctet(2)), high, index);
    }
    uint8_t* next = rest;
    for (size_t index = 0; index < whole; index += 32) {
      ahead.FetchLine();
      const auto escapes = EscapesAt<uint32_t>(low, high, index);
      for (size_t lane = 0; lane < 32; lane += 8) {
        const uint32_t mask = escapes >> lane & 0xFF;
        hn::StoreU(Shuffled(ranks + index + lane, kEscapeShuffles.pack[mask]) - hn::Set(EightOctets(), exact::kEscape),
                   EightOctets(), next);
        next += hwy::PopCount(mask);
      }
    }
    lookahead = ahead;
    return static_cast<size_t>(next - rest) + scalar::PeelTier(ranks, whole, tier, next);
  }

  void RestoreTier(PlanesIn tier, const uint8_t* rest, uint8_t* ranks, Lookahead& lookahead) const override {
    const size_t whole = Whole(tier.count);
    const uint8_t* low = tier.Plane(0);
    const uint8_t* high = tier.Plane(1);
    Lookahead ahead = lookahead;
    for (size_t index = 0; index < whole; index += 32) {
      ahead.FetchLine();
      const auto escapes = EscapesAt<uint32_t>(low, high, index);
      for (size_t lane = 0; lane < 32; lane += 8) {
        const uint32_t mask = escapes >> lane & 0xFF;
        hn::StoreU(Shuffled(rest, kEscapeShuffles.deal[mask]), EightOctets(), ranks + index + lane);
        rest += hwy::PopCount(mask);
      }
    }
    // In a loop of its own, since a wide load waits for narrow stores that are still in flight.
    for (size_t index = 0; index < whole; index += kOctets) {
      for (size_t line = 0; line < kOctets; line += 32) ahead.FetchLine();
      const OctetVector codes = AppendBit(AppendBit(SplatOctet(0), GetPlane(high, index)), GetPlane(low, index));
      PutOctets(codes + GetOctets(ranks + index), ranks + index);
    }
    lookahead = ahead;
    scalar::RestoreTier(tier, whole, rest, ranks);
  }

  [[nodiscard]] size_t CountEscapes(PlanesIn tier) const override {
    size_t escapes = 0;
    size_t index = 0;
    for (; index + 64 <= tier.count; index += 64) {
      escapes += hwy::PopCount(EscapesAt<uint64_t>(tier.Plane(0), tier.Plane(1), index));
    }
    return escapes + scalar::CountEscapes(tier, index);
  }

 private:
  // How many values fill whole vectors and whole 32-bit words of a plane.
  static size_t Whole(size_t count) { return count - count % std::max<size_t>(kOctets, 32); }

  static bool FillVectors(std::span<const ElementRun> runs) {
    return std::ranges::all_of(runs, [](ElementRun run) { return run.count >= kOctets; });
  }
};
