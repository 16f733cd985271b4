// The codecs with no node behind them, for calibration and evaluation.
#include <ctime>
#include <thread>

#include "client/api/checks.h"
#include "client/core/frame_encoder.h"
#include "client/core/task_window.h"
#include "client/python/bindings/bindings.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/predictive/predictive.h"
#include "kernels/codecs/predictive/tally.h"

namespace kvtrie::python {
namespace {

using nb::literals::operator""_a;
using predictive::GroupTally;
using predictive::Tally;

// Times are of the threads' own work, checksums included.
struct RoundTrip {
  uint64_t bytes = 0;
  double encode_seconds = 0;
  double decode_seconds = 0;
  int frames = 0;
  int refined_frames = 0;
  int fallback_frames = 0;

  void operator+=(const RoundTrip& other) {
    bytes += other.bytes;
    encode_seconds += other.encode_seconds;
    decode_seconds += other.decode_seconds;
    frames += other.frames;
    refined_frames += other.refined_frames;
    fallback_frames += other.fallback_frames;
  }
};

double ThreadSeconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

class LocalCodec {
 public:
  LocalCodec(Geometry geometry, const std::optional<nb::bytes>& profile, const std::string& backend)
      : geometry_(std::move(geometry)),
        backend_(Checked(ChooseBackend(backend))),
        threads_(std::max(1U, std::thread::hardware_concurrency())) {
    if (!profile) return;
    file_ = Checked(ParseProfile({profile->c_str(), profile->c_str() + profile->size()}));
    Check(file_->profile->Fits(geometry_));
  }

  // Sends KV through real frames into `destination`.
  RoundTrip Send(const std::string& quality, const std::string& codec, std::vector<Token> tokens,
                 const LayerTensors& kv, const LayerTensors& destination, std::optional<int> key_bits,
                 std::optional<int> value_bits, bool hide_tokens) {
    const ClientOptions options = {.quality = Checked(ParseQuality(quality)),
                                   .codec = Checked(ParseCodec(codec)),
                                   .key_bits = key_bits,
                                   .value_bits = value_bits};
    const CodecId id =
        Checked(ChooseCodec(options.quality, options.codec, file_ && !geometry_.has_scales(), geometry_.dtype));
    const FrameEncoder encoder =
        Checked(FrameEncoder::Make(id, options.quality, Checked(TurboWidthsOf(options)), file_, *backend_));
    const FrameEncoder fallback = FrameEncoder::FallbackFor(**FindCodec(id), *backend_);
    const KvView source = ViewOf(kv, geometry_, tokens.size());
    const KvView target = ViewOf(destination, geometry_, tokens.size());
    const nb::gil_scoped_release release;
    const KeyChain keys = KeysOf(std::move(tokens), hide_tokens);

    TaskWindow<RoundTrip> window(threads_, ThreadPool::Urgency::kUsual, Deadline::max());
    for (uint32_t block = 0; block < keys.blocks(); ++block) {
      for (const Part& part : encoder.codec->Parts(geometry_)) {
        window.Push(0, [&, part, range = keys.Block(block)] {
          const double start = ThreadSeconds();
          const KvSlice slice = {&geometry_, &source, part, range, keys.tokens()};
          Result<EncodedFrame> usual = encoder.Encode(keys, slice);
          const bool fell_back = !usual.ok();
          const EncodedFrame sent = Checked(fell_back ? fallback.Encode(keys, slice) : std::move(usual));
          const double encoded = ThreadSeconds();
          const size_t size = sent.bytes.span.size();
          const VerifiedFrame frame = Checked(VerifiedFrame::Verify(sent.bytes.span, keys, range.end));
          Check((fell_back ? fallback : encoder)
                    .codec->Decode(frame.payload(), {&geometry_, &target, part, range, keys.tokens()}, range.end));
          return RoundTrip{size, encoded - start,      ThreadSeconds() - encoded,
                           1,    sent.refined ? 1 : 0, fell_back ? 1 : 0};
        });
      }
    }
    RoundTrip total;
    while (!window.empty()) total += SyncWait(window.Pop());
    return total;
  }

  // On the calling thread, without the GIL.
  Tally TallyOf(const std::string& quality, std::vector<Token> tokens, const LayerTensors& kv) const {
    const Quality lossy = Checked(ParseQuality(quality));
    if (!file_ || lossy == Quality::kExact) throw std::invalid_argument("a tally needs a profile and a lossy quality");
    const PredictiveCodec codec(*backend_, file_->profile, lossy);
    const KvView source = ViewOf(kv, geometry_, tokens.size());
    const nb::gil_scoped_release release;
    const KeyChain keys = KeysOf(std::move(tokens), false);
    Tally tally(*file_->profile);
    for (uint32_t block = 0; block < keys.blocks(); ++block) {
      for (const Part& part : codec.Parts(geometry_))
        Check(tally.Add(Checked(codec.CodingOf(part)), {&geometry_, &source, part, keys.Block(block), keys.tokens()}));
    }
    return tally;
  }

 private:
  // An engine that hides its tokens names them as it would an image.
  static KeyChain KeysOf(std::vector<Token> tokens, bool hidden) {
    std::vector<Media> media;
    if (hidden && !tokens.empty()) {
      std::ranges::fill(tokens, 0);
      media.push_back({.range = {0, static_cast<uint32_t>(tokens.size())}});
    }
    return Checked(KeyChain::Make({}, std::move(tokens), std::move(media)));
  }

  Geometry geometry_;
  std::optional<ProfileFile> file_;
  const Backend* backend_;
  ThreadPool threads_;
};

// A flat NumPy array that keeps its owner alive.
template <typename Owner>
void BindSums(nb::class_<Owner>& owner, const char* name, std::vector<double> Owner::* field) {
  owner.def_prop_ro(name, [field](Owner& self) {
    return nb::ndarray<nb::numpy, double>((self.*field).data(), {(self.*field).size()});
  });
}

}  // namespace

void BindCalibration(nb::module_& module) {
  nb::class_<GroupTally> group(module, "GroupTally");
  BindSums(group, "products", &GroupTally::products);
  BindSums(group, "squares", &GroupTally::squares);
  BindSums(group, "sent", &GroupTally::sent);
  BindSums(group, "costs", &GroupTally::costs);
  BindSums(group, "errors", &GroupTally::errors);

  nb::class_<Tally> tally(module, "Tally");
  tally.def_ro("groups", &Tally::groups).def_ro("multiplications", &Tally::multiplications);
  BindSums(tally, "letters", &Tally::letters);
  BindSums(tally, "excesses", &Tally::excesses);

  nb::class_<RoundTrip>(module, "RoundTrip")
      .def_ro("bytes", &RoundTrip::bytes)
      .def_ro("encode_seconds", &RoundTrip::encode_seconds)
      .def_ro("decode_seconds", &RoundTrip::decode_seconds)
      .def_ro("frames", &RoundTrip::frames)
      .def_ro("refined_frames", &RoundTrip::refined_frames)
      .def_ro("fallback_frames", &RoundTrip::fallback_frames);

  nb::class_<LocalCodec>(module, "LocalCodec")
      .def(nb::init<Geometry, const std::optional<nb::bytes>&, const std::string&>(), "geometry"_a, "profile"_a.none(),
           "backend"_a = "")
      .def("round_trip", &LocalCodec::Send, "quality"_a, "codec"_a, "tokens"_a, "kv"_a, "destination"_a.noconvert(),
           nb::kw_only(), "key_bits"_a = nb::none(), "value_bits"_a = nb::none(), "hide_tokens"_a = false)
      .def("tally", &LocalCodec::TallyOf, "quality"_a, "tokens"_a, "kv"_a);
}

}  // namespace kvtrie::python
