// The predictive codec with no node behind it, for calibration to measure and tune.
#include <thread>

#include "client/pipeline/frame_encoder.h"
#include "client/pipeline/task_window.h"
#include "client/python/bindings/bindings.h"
#include "kernels/backend/choice.h"
#include "kernels/codecs/predictive.h"
#include "kernels/codecs/predictive_trace.h"

namespace kvtrie::python {
namespace {

using nb::literals::operator""_a;
using predictive::Trace;

class LocalCodec {
 public:
  LocalCodec(Geometry geometry, const nb::bytes& profile)
      : geometry_(std::move(geometry)),
        file_(Checked(ParseProfile({profile.c_str(), profile.c_str() + profile.size()}))),
        backend_(AvailableBackends().front()),
        threads_(std::max(1U, std::thread::hardware_concurrency())) {
    Check(file_.profile->Fits(geometry_));
  }

  // Sends KV through real frames into `destination`, and returns their size.
  uint64_t RoundTrip(const std::string& quality, std::vector<Token> tokens, const LayerTensors& kv,
                     const LayerTensors& destination) {
    const FrameEncoder encoder = {std::make_shared<PredictiveCodec>(*backend_, file_.profile, Lossy(quality)), file_};
    const KvView source = ViewOf(kv, geometry_, tokens.size());
    const KvView target = ViewOf(destination, geometry_, tokens.size());
    const nb::gil_scoped_release release;
    const KeyChain keys = Checked(KeyChain::Make({}, std::move(tokens)));
    TaskWindow<size_t> window(threads_);
    for (uint32_t block = 0; block < keys.blocks(); ++block) {
      for (const Part& part : encoder.codec->Parts(geometry_)) {
        window.Push(0, [&, part, range = keys.Block(block)] {
          Bytes bytes = Checked(encoder.Encode(keys, {&geometry_, &source, part, range, keys.tokens()}));
          const size_t size = bytes.size();
          const VerifiedFrame frame = Checked(VerifiedFrame::Verify(std::move(bytes), keys, range.end));
          Check(encoder.codec->Decode(frame.payload(), {&geometry_, &target, part, range, keys.tokens()}, range.end));
          return size;
        });
      }
    }
    uint64_t total = 0;
    while (!window.empty()) total += window.Pop();
    return total;
  }

  // One trace for each block of the prompt.
  std::vector<Trace> TraceGroup(const std::string& quality, size_t group, std::vector<Token> tokens,
                                const LayerTensors& kv) {
    const Quality lossy = Lossy(quality);
    const Part part = PredictiveCodec(*backend_, file_.profile, lossy).Parts(geometry_).at(group);
    const KvView source = ViewOf(kv, geometry_, tokens.size());
    const nb::gil_scoped_release release;
    const KeyChain keys = Checked(KeyChain::Make({}, std::move(tokens)));
    TaskWindow<Trace> window(threads_);
    for (uint32_t block = 0; block < keys.blocks(); ++block) {
      window.Push(0, [&, range = keys.Block(block)] {
        const KvSlice slice = {&geometry_, &source, part, range, keys.tokens()};
        predictive::Frame frame(*backend_, *file_.profile, lossy, group, slice, PredictiveCodec::Coded(range));
        Check(frame.Analyse());
        return TraceOf(frame);
      });
    }
    std::vector<Trace> traces;
    while (!window.empty()) traces.push_back(window.Pop());
    return traces;
  }

 private:
  static Quality Lossy(const std::string& name) {
    const Quality quality = Checked(ParseQuality(name));
    if (quality == Quality::kExact) Check(Invalid("a profile has no tuning for the quality exact"));
    return quality;
  }

  Geometry geometry_;
  ProfileFile file_;
  const Backend* backend_;
  ThreadPool threads_;
};

// A flat NumPy array that keeps its trace alive.
template <typename T>
void BindField(nb::class_<Trace>& trace, const char* name, std::vector<T> Trace::* field) {
  trace.def_prop_ro(
      name, [field](Trace& self) { return nb::ndarray<nb::numpy, T>((self.*field).data(), {(self.*field).size()}); });
}

void BindFormat(nb::module_& module) {
  module.attr("PROFILE_VERSION") = kProfileVersion;
  module.attr("LANES") = rans::kLanes;
  module.attr("SLOTS") = rans::kSlots;
  module.attr("LETTERS") = rans::kLetters;
  module.attr("ZERO_LETTER") = rans::kZeroLetter;
  module.attr("ESCAPE_LETTER") = rans::kEscapeLetter;
  module.attr("STEP_SIXTEENTHS") = std::vector(predictive::kStepSixteenths.begin(), predictive::kStepSixteenths.end());
  module.attr("MAX_COLUMNS") = predictive::kMaxColumns;
  module.attr("MAX_WEIGHT") = predictive::kMaxWeight;
  module.attr("REFINED_COLUMNS") = predictive::kRefinedColumns;
  module.attr("REFINEMENT_BITS") = predictive::kRefinementBits;
  module.attr("CONTEXTS") = predictive::kContexts;
  module.attr("TAP_BITS") = predictive::kTapBits;
  module.attr("MATCH_LENGTHS") = predictive::kMatchLengths;
  module.attr("SPREADS") = predictive::kSpreads;
  module.attr("UNIT_SPREAD") = predictive::kUnitSpread;
  module.attr("ENERGIES") = predictive::kEnergies;
  module.attr("USUAL_ENERGY") = predictive::kUsualEnergy;
  module.attr("HEADER_TABLE") = predictive::kHeaderTable;
  module.attr("TABLES") = predictive::kTables;
}

}  // namespace

void BindCalibration(nb::module_& module) {
  BindFormat(module);

  nb::class_<Trace> trace(module, "Trace");
  trace.def_ro("columns", &Trace::columns);
  BindField(trace, "sent", &Trace::sent);
  BindField(trace, "sixteenths", &Trace::sixteenths);
  BindField(trace, "match_length", &Trace::match_length);
  BindField(trace, "header", &Trace::header);
  BindField(trace, "table_offset", &Trace::table_offset);
  BindField(trace, "symbols", &Trace::symbols);
  BindField(trace, "coefficients", &Trace::coefficients);
  BindField(trace, "contexts", &Trace::contexts);

  nb::class_<LocalCodec>(module, "LocalCodec")
      .def(nb::init<Geometry, const nb::bytes&>(), "geometry"_a, "profile"_a)
      .def("round_trip", &LocalCodec::RoundTrip, "quality"_a, "tokens"_a, "kv"_a, "destination"_a.noconvert())
      .def("trace", &LocalCodec::TraceGroup, "quality"_a, "group"_a, "tokens"_a, "kv"_a);
}

}  // namespace kvtrie::python
