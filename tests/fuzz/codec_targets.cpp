// Each codec's payloads. An input's first two bytes choose what it is for, and where the reader stops.
#include "client/extensions/replay/archive.h"
#include "common/frame/frame.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/registry.h"
#include "kernels/codecs/residual/residual.h"
#include "kernels/codecs/tokens/distribution.h"
#include "kernels/codecs/tokens/replay.h"
#include "tests/fuzz/target.h"
#include "tests/support/checks.h"
#include "tests/support/edited.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

// Decodes each payload on the scalar back end and on a fast one. Few changes to an entropy stream pass its checks, so
// an input may instead be KV, which is coded first.
class CodecTarget final : public FuzzTarget {
 public:
  explicit CodecTarget(const std::vector<CodecId>& ids) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3}) {
      const auto model = std::make_shared<ToyModel>(dtype);
      model->Forget();
      for (const CodecId id : ids) {
        AddCase(id, model, {0, 20}, model->geometry().Layers(0, 2));
        AddCase(id, model, {7, 44}, model->geometry().Layers(2, 4));
      }
    }
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    const auto [choice, cut] = reader.Read<std::array<uint8_t, 2>>();
    const Case& one = cases_[choice % kUses / 2 % cases_.size()];
    const uint32_t stop = one.range.end - cut % one.range.size();
    const Backend& fast = *backends_[choice / kUses % backends_.size()];
    if (choice % 2 == 0) return Decode(one, fast, reader.rest(), stop) != nullptr;

    OwnedKv kv(one.model->geometry(), one.range.end);
    std::ranges::copy(one.kv, kv.memory().begin());
    for (Bytes& plane : kv.memory().subspan(size_t{2} * one.part.layer_begin)) {
      const ByteSpan bytes = reader.Take(std::min(reader.rest().size(), plane.size() / 8));
      std::ranges::copy_backward(bytes, plane.end());
    }
    const Bytes payload = Encode(one, fast, kv);
    if (payload.empty()) return false;
    const auto decoded = Decode(one, fast, payload, one.range.end);
    Require(decoded != nullptr, "what is coded decodes");
    if (one.quality != Quality::kExact) return true;
    Bytes written;
    Bytes read;
    KvRows(kv.geometry(), kv.view(), one.part, one.range).AppendTo(written);
    KvRows(kv.geometry(), decoded->view(), one.part, one.range).AppendTo(read);
    Require(read == written, "a lossless codec restores every bit");
    return true;
  }

 private:
  static constexpr size_t kUses = 32;

  struct Case {
    CodecId id;
    Quality quality;
    std::shared_ptr<const ToyModel> model;
    std::shared_ptr<const Profile> profile;
    TokenRange range;
    Part part;
    std::vector<Bytes> kv;
    Bytes base;
  };

  void AddCase(CodecId id, const std::shared_ptr<ToyModel>& model, TokenRange range, const Part& part) {
    const bool lossy = Must(FindCodec(id))->lossy;
    OwnedKv kv = model->Prefill(std::span(tokens_).first(range.end));
    // An outlier takes escapes.
    std::vector<float> row = kv.Row(12);
    row.front() = row.back() = 60;
    kv.SetRow(12, row);
    Case one = {id, lossy ? Quality::kHigh : Quality::kExact, model, Must(model->MakeProfile()), range, part};
    one.kv.assign(kv.memory().begin(), kv.memory().end());
    const Backend& scalar = *backends_.back();
    if (id == CodecId::kResidual) {
      const OwnedKv base = model->Prefill(base_tokens_);
      const Status coded = PredictiveCodec(scalar, one.profile, one.quality)
                               .Encode({&base.geometry(), &base.view(), part, kBaseRange, base_tokens_}, one.base);
      if (!coded.ok()) return;
    }
    const Bytes payload = Encode(one, scalar, kv);
    if (payload.empty()) return;
    AddSeed({static_cast<uint8_t>(2 * cases_.size()), 0}, payload);
    AddSeed({static_cast<uint8_t>(2 * cases_.size() + 1), 0}, Bytes(8));
    cases_.push_back(std::move(one));
  }

  [[nodiscard]] KvSlice SliceOf(const Case& one, const OwnedKv& kv, uint32_t stop) const {
    return {&kv.geometry(), &kv.view(), one.part, one.range, std::span(tokens_).first(stop)};
  }

  static ResidualCodec AgainstBase(const Case& one, const Backend& backend, size_t bases = 1) {
    return {backend, one.profile, one.quality, {.frames = {bases, {kBaseRange, one.base}}}};
  }

  // Empty for KV that the codec does not hold.
  [[nodiscard]] Bytes Encode(const Case& one, const Backend& backend, const OwnedKv& kv) const {
    const KvSlice slice = SliceOf(one, kv, one.range.end);
    const std::array references = {
        residual::Reference{{1, 2, 3}, {{{}, {0, 3}}, {{base_tokens_[3], base_tokens_[4]}, {9, one.range.end}}}}};
    Bytes alone;
    Bytes payload;
    const Status status = one.id == CodecId::kResidual
                              ? AgainstBase(one, backend).EncodeBoth(slice, references, alone, payload)
                              : Must(MakeCodec(one.id, one.quality, one.profile, backend))->Encode(slice, payload);
    Require(status.ok() || payload.empty(), "a codec that fails appends nothing");
    return payload;
  }

  [[nodiscard]] std::unique_ptr<OwnedKv> DecodeOn(const Case& one, const Backend& backend, ByteSpan payload,
                                                  uint32_t stop) const {
    auto kv = std::make_unique<OwnedKv>(one.model->geometry(), one.range.end);
    const KvSlice slice = SliceOf(one, *kv, stop);
    Status status;
    if (one.id != CodecId::kResidual) {
      status = Must(MakeCodec(one.id, one.quality, one.profile, backend))->Decode(payload, slice, stop);
    } else {
      const auto references = ResidualCodec::ReferencesOf(payload, one.range);
      status = AgainstBase(one, backend, references.ok() ? references->size() : 1).Decode(payload, slice, stop);
    }
    if (!status.ok()) {
      Require(kv->SameMemory(OwnedKv(kv->geometry(), one.range.end)), "a payload that fails writes nothing");
      return nullptr;
    }
    Require(kv->Untouched({std::max(one.range.begin, 1U) - 1, one.range.begin}) &&
                kv->Untouched({stop, std::min(stop + 1, one.range.end)}),
            "no other tokens are written");
    return kv;
  }

  // Null if the payload is refused.
  [[nodiscard]] std::unique_ptr<OwnedKv> Decode(const Case& one, const Backend& fast, ByteSpan payload,
                                                uint32_t stop) const {
    auto reference = DecodeOn(one, *backends_.back(), payload, stop);
    const auto other = DecodeOn(one, fast, payload, stop);
    Require((reference == nullptr) == (other == nullptr), "all back ends take the same payloads");
    Require(!other || one.quality != Quality::kExact || other->SameMemory(*reference),
            "all back ends give the same bits");
    return reference;
  }

  static constexpr TokenRange kBaseRange = {0, 48};

  const std::vector<const Backend*> backends_ = AvailableBackends();
  const std::vector<Token> base_tokens_ = ToyModel::Text(1, kBaseRange.end);
  const std::vector<Token> tokens_ = Edited(base_tokens_, 3, 2, 6);
  std::vector<Case> cases_;
};

// Both payloads of tokens, alone and in an archive.
class TokensTarget final : public FuzzTarget {
 public:
  TokensTarget() {
    for (size_t id = 0; id < logits_.size(); ++id) logits_[id] = -static_cast<float>(id);
    const tokens::Distribution distribution(logits_);
    for (Token index = 0; index < 40; ++index) {
      ids_.push_back(index == 9 ? 60 : index * index % 3);
      odds_.push_back(distribution.OddsOf(ids_.back()));
    }
    view_ = {DType::kFloat32, static_cast<uint32_t>(ids_.size()), {{.keys = {odds_.data(), tokens::kIdBits}}}};
    for (uint8_t choice = 0; choice < 2; ++choice) {
      Bytes payload;
      Must(ReplayCodec(kCodecs.at(choice)).Encode(Slice(), payload));
      AddSeed({choice, 0}, payload);
      const Bytes archive = Must(WriteArchive("toy", ids_, choice == 0 ? std::span(odds_) : std::span<tokens::Odds>()));
      AddSeed({2, 0}, ByteSpan(archive).first(archive.size() - 16));
    }
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    const auto [choice, cut] = reader.Read<std::array<uint8_t, 2>>();
    if (choice < 2) return ReplayCodec(kCodecs.at(choice)).Decode(reader.rest(), Slice(), 40 - cut % 30U).ok();
    Bytes archive(reader.rest().begin(), reader.rest().end());
    SealFrame(archive);
    const ArchivedTokens read = ReadArchive(archive, "toy", 64, [this](auto /*fed*/) { return std::span(logits_); });
    Require(read.ids.empty() || std::ranges::max(read.ids) < 64, "an archive's ids lie in the vocabulary");
    return read.reason.ok();
  }

 private:
  static constexpr std::array kCodecs = {CodecId::kTokens, CodecId::kTokenIds};

  [[nodiscard]] KvSlice Slice() const { return {&OddsGeometry(), &view_, OddsGeometry().whole(), {5, 40}, ids_}; }

  std::vector<float> logits_ = std::vector<float>(64);
  std::vector<Token> ids_;
  std::vector<tokens::Odds> odds_;
  KvView view_;
};

}  // namespace

void AddCodecTargets(FuzzTargets& targets) {
  const auto of = [](const std::vector<CodecId>& ids) { return [ids] { return std::make_unique<CodecTarget>(ids); }; };
  targets["exact"] = of({CodecId::kRaw, CodecId::kExact});  // An exact payload may hold a raw one.
  targets["ladder"] = of({CodecId::kLadder});
  targets["predictive"] = of({CodecId::kPredictive});
  targets["residual"] = of({CodecId::kResidual});
  targets["turbo"] = of({CodecId::kTurbo});
  targets["tokens"] = [] { return std::make_unique<TokensTarget>(); };
}

}  // namespace kvtrie::test
