"""A custom pass that takes a parameter. Run it as: custom_pass.py INPUT OUTPUT"""

import sys

import graphwright


@graphwright.register_pass("place_convolutions")
class PlaceConvolutions(graphwright.CustomPass):
    def optimize(self, graph, context):
        for node in graph.node:
            if node.op == "Conv2D":
                node.device = self.parameters["device"].s.decode()


CONFIG = """
custom_optimizers {
  name: "place_convolutions"
  parameter_map { key: "device" value { s: "/device:CPU:0" } }
}
"""

if __name__ == "__main__":
    graphwright.optimize(sys.argv[1], CONFIG).save(sys.argv[2])
