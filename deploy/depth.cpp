// Runs a stereo bundle on a raw pair, and writes depth in millimetres. deploy/cpp.md has the steps.
//   depth BUNDLE RIG LEFT RIGHT OUT.png
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

const float kMinConfidence = 0.8f;

cv::Mat read(const std::string& path, int flags) {
  cv::Mat image = cv::imread(path, flags);
  if (image.empty()) throw std::runtime_error(path + " cannot be read");
  return image;
}

// One view, rectified and padded to the graph's size, in RGB order.
cv::Mat prepared(const cv::Mat& raw, const cv::Mat& x, const cv::Mat& y, cv::Size graph) {
  if (raw.size() != x.size()) throw std::runtime_error("a view is not of the rig's size");
  if (raw.cols > graph.width || raw.rows > graph.height)
    throw std::runtime_error("the views are larger than the bundle's size");
  cv::Mat view;
  cv::remap(raw, view, x, y, cv::INTER_LINEAR, cv::BORDER_REPLICATE);
  cv::copyMakeBorder(view, view, 0, graph.height - view.rows, 0, graph.width - view.cols,
                     cv::BORDER_REPLICATE);
  cv::cvtColor(view, view, cv::COLOR_BGR2RGB);
  return view;
}

int main(int count, char** words) try {
  if (count != 6) throw std::runtime_error("usage: depth BUNDLE RIG LEFT RIGHT OUT.png");
  const std::string bundle = words[1], rig = words[2];
  const cv::Mat maps = read(rig + "/maps.pfm", cv::IMREAD_UNCHANGED);
  const cv::FileStorage camera(rig + "/camera.json", cv::FileStorage::READ);
  const int rows = maps.rows / 4;
  const auto map = [&](int n) { return maps.rowRange(n * rows, (n + 1) * rows); };

  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
  Ort::Env environment;
  Ort::Session session(environment, (bundle + "/model.onnx").c_str(), Ort::SessionOptions());
  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  const cv::Size graph(shape[2], shape[1]);
  if (shape[3] != 3) throw std::runtime_error("the bundle is of format 1: extract it again");

  // In a live loop, all from here on is done for each frame.
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  cv::Mat views[2];
  std::vector<Ort::Value> inputs;
  for (int n = 0; n < 2; ++n) {
    views[n] = prepared(read(words[3 + n], cv::IMREAD_COLOR), map(2 * n), map(2 * n + 1), graph);
    inputs.push_back(Ort::Value::CreateTensor(memory, views[n].ptr<uint8_t>(), 3 * views[n].total(),
                                              shape.data(), shape.size()));
  }
  const char *input_names[] = {"left", "right"}, *output_names[] = {"disparity", "confidence"};
  auto outputs = session.Run({}, input_names, inputs.data(), 2, output_names, 2);
  const auto output = [&](int n) {
    return cv::Mat(graph, CV_32F, outputs[n].GetTensorMutableData<float>())(
        cv::Rect(0, 0, maps.cols, rows));
  };

  const cv::Mat parallax = output(0) + double(camera["offset_px"]);
  cv::Mat depth = 1000 * double(camera["fx"]) * double(camera["baseline_m"]) / parallax;
  depth.setTo(0, (output(1) < kMinConfidence) | (parallax < 1) | (depth > 65535));
  depth.convertTo(depth, CV_16U);
  if (!cv::imwrite(words[5], depth)) throw std::runtime_error("the depth cannot be written");
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
