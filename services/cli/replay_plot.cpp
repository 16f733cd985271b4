#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "services/cli/display.h"
#include "services/cli/replay.h"

namespace kvtrie {
namespace {

// Capacity runs along a logarithmic axis.
class CapacityPlot {
 public:
  CapacityPlot(const ReplayReport& report, std::ostream& out)
      : report_(&report),
        out_(&out),
        step_(report.limit > 0.5 ? 0.1 : 0.05),
        steps_(static_cast<int>(report.limit / step_) + 1) {}

  void DrawAxes() const {
    for (int step = 0; step <= steps_; ++step) {
      const double y = Y(step * step_);
      *out_ << fmt::format("<path d='M{} {:.1f}H{}' stroke='#ddd'/>\n", kLeft, y, kRight);
      Text(kLeft - 8, y + 4, "end", fmt::format("{:.2f}", step * step_));
    }
    for (const ReplayPoint& point : report_->curve) {
      Text(X(point), kBottom + 18, "middle", std::to_string(point.capacity_blocks));
      if (point.purchase) Text(X(point), kBottom + 34, "middle", SizeText(point.purchase->disk));
    }
    const std::string unit = "Capacity in blocks of " + Counted(report_->trace->block_tokens, "token");
    Text((kLeft + kRight) / 2, kBottom + 56, "middle", report_->model ? unit + ", and as disk on all nodes" : unit);
    Text(kLeft - 8, kTop - 20, "end", "Hit ratio");
  }

  void DrawCurve(double ReplayPoint::* ratio, const char* name, const char* colour, const char* dashes) {
    const std::string pen =
        fmt::format("fill='none' stroke='{}' stroke-width='2' stroke-dasharray='{}'", colour, dashes);
    *out_ << "<polyline points='";
    for (const ReplayPoint& point : report_->curve) *out_ << fmt::format("{:.1f},{:.1f} ", X(point), Y(point.*ratio));
    *out_ << fmt::format("' {}/>\n<path d='M{} {}h28' {}/>\n", pen, legend_, kTop - 24, pen);
    Text(legend_ + 34, kTop - 20, "start", name);
    legend_ += 100;
  }

  void DrawEngines() const {
    const double y = Y(report_->engine_hit_ratio);
    *out_ << fmt::format("<path d='M{} {:.1f}H{}' stroke='black' stroke-dasharray='4 4'/>\n", kLeft, y, kRight);
    Text(kRight, y - 6, "end", "The engines alone");
  }

  void MarkAdvice() const {
    const ReplayPoint& advice = report_->chosen;
    const double x = std::max(X(advice), kLeft);
    *out_ << fmt::format("<path d='M{:.1f} {}V{}' stroke='black'/>\n", x, kTop, kBottom);
    std::string label = "Advised: " + Counted(advice.capacity_blocks, "block");
    if (advice.purchase) label += fmt::format(", {} of disk", SizeText(advice.purchase->disk));
    const bool is_late = x > kRight - 270;
    Text(x + (is_late ? -6 : 6), kBottom - 8, is_late ? "end" : "start", label);
  }

 private:
  static constexpr double kLeft = 70;
  static constexpr double kRight = 760;
  static constexpr double kTop = 80;
  static constexpr double kBottom = 400;

  [[nodiscard]] double X(const ReplayPoint& point) const {
    const auto place = [](const ReplayPoint& one) { return std::log(static_cast<double>(one.capacity_blocks)); };
    const double first = place(report_->curve.front());
    return kLeft + (kRight - kLeft) * (place(point) - first) / std::max(place(report_->curve.back()) - first, 0.5);
  }

  [[nodiscard]] double Y(double ratio) const { return kBottom - (kBottom - kTop) * ratio / (steps_ * step_); }

  void Text(double x, double y, const char* anchor, const std::string& text) const {
    *out_ << fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", x, y, anchor, text);
  }

  const ReplayReport* report_;
  std::ostream* out_;
  double step_;
  int steps_;
  double legend_ = kLeft + 30;
};

}  // namespace

void PlotReplay(const ReplayReport& report, std::ostream& out) {
  const std::string title =
      fmt::format("Hit ratio against capacity, for {} on {}", Counted(report.trace->requests.size(), "request"),
                  Counted(report.nodes, "node"));
  out << fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 470' font-family='sans-serif' font-size='12'>\n"
      "<title>{0}</title>\n<rect width='800' height='470' fill='white'/>\n"
      "<text x='400' y='28' text-anchor='middle' font-size='16'>{0}</text>\n",
      title);
  CapacityPlot plot(report, out);
  plot.DrawAxes();
  plot.DrawCurve(&ReplayPoint::belady, "Belady", "#666", "2 4");
  plot.DrawCurve(&ReplayPoint::lru, "LRU", "#d55e00", "8 4");
  plot.DrawCurve(&ReplayPoint::s3_fifo, "S3-FIFO", "#009e73", "8 3 2 3");
  plot.DrawCurve(&ReplayPoint::arc, "ARC", "#cc79a7", "4 2");
  if (std::string_view(report.policy) != "lru")
    plot.DrawCurve(&ReplayPoint::hit_ratio, report.policy, "#0072b2", "none");
  if (report.engines) {
    plot.DrawCurve(&ReplayPoint::with_engines, "With the engines", "black", "none");
    plot.DrawEngines();
  }
  if (report.advised && report.can_help()) plot.MarkAdvice();
  out << "</svg>\n";
}

}  // namespace kvtrie
