// Trains a small network to predict how a curve bends at each of its points, with no Python.
// It does so twice from one start, to show both ways for a gradient to reach an optimizer.
//
//   train [cpu|cuda] [FILE]     FILE receives the data and the weights, for torch.load
#include <layerzoo/ops.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <fstream>
#include <iostream>

constexpr int64_t kCurves = 8, kPoints = 64, kSlots = 3, kWidth = 8, kSteps = 200;

struct Data {
  torch::Tensor points;     // (B, 3, N)
  torch::Tensor neighbors;  // (B, N, K), 1-based
  torch::Tensor target;     // (B, N, 3)
};

Data make_curves(torch::Device device) {
  const auto points = torch::randn({kCurves, 3, kPoints}, device);
  // Each point's predecessor, itself and its successor. A slot past either end is 0: empty.
  const auto slots = torch::arange(kPoints)
                         .unsqueeze(1)
                         .add(torch::arange(kSlots))
                         .remainder(kPoints + 1)
                         .to(device);
  const auto bend = torch::constant_pad_nd(points, {1, 1}).diff(2);
  return {points, slots.expand({kCurves, kPoints, kSlots}), bend.mT() / 4};
}

struct Network : torch::nn::Module {
  torch::nn::Linear embed = register_module("embed", torch::nn::Linear(3, kWidth));
  torch::nn::Linear mix = register_module("mix", torch::nn::Linear((3 + 2 * kWidth) * kSlots, 3));

  torch::Tensor forward(const Data& data) {
    const auto features = embed(data.points.mT()).mT();
    const auto [nx, ny, nz] =
        layerzoo::neighbor_fill(data.points, features.tanh(), features.sigmoid(), data.neighbors);
    return mix(torch::cat({nx, ny, nz}, 1).mT().reshape({kCurves, kPoints, -1}));
  }
};

// The loss is a node of the graph, and its backward calls the gradient kernel.
void through_the_loss(const torch::Tensor& output, const torch::Tensor& target) {
  layerzoo::quadratic_loss(output, target).backward();
}

// Backward starts at the network's output, from a gradient that may come from anywhere.
void from_the_gradient(const torch::Tensor& output, const torch::Tensor& target) {
  output.backward(layerzoo::quadratic_loss_gradient(output, target));
}

Network make_network(torch::Device device) {
  torch::manual_seed(1);
  Network network;
  network.to(device);
  return network;
}

torch::Tensor weights_of(const Network& network) {
  std::vector<torch::Tensor> weights;
  for (const auto& parameter : network.parameters()) weights.push_back(parameter.flatten());
  return torch::cat(weights).detach();
}

torch::Tensor train(const char* name, const Data& data, decltype(through_the_loss) backward) {
  Network network = make_network(data.points.device());
  const auto loss = [&] {
    return layerzoo::quadratic_loss(network.forward(data), data.target).item<float>();
  };
  const float first_loss = loss();
  torch::optim::SGD optimizer(network.parameters(), torch::optim::SGDOptions(0.05).momentum(0.5));
  for (int64_t step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    backward(network.forward(data), data.target);
    optimizer.step();
  }
  std::cout << name << ": loss " << first_loss << " -> " << loss() << "\n";
  return weights_of(network);
}

void save(const std::string& path, const c10::Dict<std::string, torch::Tensor>& tensors) {
  const std::vector<char> bytes = torch::pickle_save(tensors);
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), bytes.size()).flush()) {
    throw std::runtime_error("can't write " + path);
  }
}

int main(int argc, char** argv) try {
  const torch::Device device(argc > 1 ? argv[1] : "cpu");
  torch::manual_seed(0);
  const Data data = make_curves(device);

  const auto first = train("loss.backward()", data, through_the_loss);
  const auto second = train("output.backward(gradient)", data, from_the_gradient);
  std::cout << "largest difference in a weight: " << (first - second).abs().max().item<float>()
            << "\n";

  if (argc > 2) {
    c10::Dict<std::string, torch::Tensor> tensors;
    tensors.insert("points", data.points);
    tensors.insert("neighbors", data.neighbors);
    tensors.insert("target", data.target);
    tensors.insert("start", weights_of(make_network(device)));
    tensors.insert("through_the_loss", first);
    tensors.insert("from_the_gradient", second);
    save(argv[2], tensors);
  }
} catch (const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  std::cerr << "error: " << (from_torch ? from_torch->what_without_backtrace() : error.what())
            << "\n";
  return 1;
}
