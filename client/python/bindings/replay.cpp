// What the codecs that replay need of a model, and their archives.
#include <nanobind/stl/function.h>

#include "client/extensions/replay/archive.h"
#include "client/python/bindings/bindings.h"
#include "kernels/codecs/tokens/distribution.h"

namespace kvtrie::python {
namespace {

using nb::literals::operator""_a;

using LogitRow = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using LogitRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using OddsRows = nb::ndarray<float, nb::shape<-1, tokens::kIdBits>, nb::c_contig, nb::device::cpu>;

std::span<tokens::Odds> SpanOfOdds(const OddsRows& rows) {
  return {reinterpret_cast<tokens::Odds*>(rows.data()), rows.shape(0)};
}

void FillOdds(const LogitRows& logits, const std::vector<Token>& ids, const OddsRows& odds) {
  if (logits.shape(0) != ids.size() || odds.shape(0) != ids.size())
    Check(Invalid("each of the ", ids.size(), " tokens needs a row of logits and one of odds"));
  const size_t vocabulary = logits.shape(1);
  const nb::gil_scoped_release release;
  for (size_t index = 0; index < ids.size(); ++index)
    SpanOfOdds(odds)[index] = tokens::Distribution({logits.data() + index * vocabulary, vocabulary}).OddsOf(ids[index]);
}

nb::bytes WriteArchiveBytes(const std::string& checkpoint, const std::vector<Token>& ids, const OddsRows& odds) {
  const Bytes archive = [&] {
    const nb::gil_scoped_release release;
    return Checked(WriteArchive(checkpoint, ids, SpanOfOdds(odds)));
  }();
  return nb::bytes(archive.data(), archive.size());
}

ArchivedTokens ReadArchiveBytes(const nb::bytes& archive, const std::string& checkpoint, uint32_t vocabulary,
                                const std::function<LogitRow(std::vector<Token>)>& next_logits) {
  LogitRow kept;
  return ReadArchive(AsBytes({archive.c_str(), archive.size()}), checkpoint, vocabulary,
                     [&](std::span<const Token> more) {
                       kept = next_logits({more.begin(), more.end()});
                       return std::span(kept.data(), kept.size());
                     });
}

}  // namespace

void BindReplay(nb::module_& module) {
  module.attr("ID_BITS") = tokens::kIdBits;
  module.attr("ODDS_TOLERANCE") = tokens::kTolerance;

  nb::class_<ArchivedTokens>(module, "ArchivedTokens")
      .def_ro("ids", &ArchivedTokens::ids)
      .def_prop_ro("reason", [](const ArchivedTokens& self) { return std::string(CodeName(self.reason.code())); })
      .def_prop_ro("message", [](const ArchivedTokens& self) { return self.reason.message(); });

  module.def("fill_odds", &FillOdds, "logits"_a, "tokens"_a, "odds"_a.noconvert(),
             "Row i of the logits is the distribution of token i.");
  module.def("write_archive", &WriteArchiveBytes, "checkpoint"_a, "tokens"_a, "odds"_a);
  module.def("read_archive", &ReadArchiveBytes, "archive"_a, "checkpoint"_a, "vocabulary"_a, "next_logits"_a);
}

}  // namespace kvtrie::python
