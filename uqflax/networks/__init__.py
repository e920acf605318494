"""The built-in networks, and the adapter that makes pure functions of any NNX module."""

from collections.abc import Callable

from uqflax.factories import Factory, as_factory, choose
from uqflax.networks.architecture import Architecture, Weights
from uqflax.networks.convnets import CNN, ResNet
from uqflax.networks.mlp import MLP
from uqflax.networks.network import Network

__all__ = ["CNN", "MLP", "NETWORKS", "Architecture", "Network", "ResNet", "Weights"]
NETWORKS: dict[str, type[Network]] = {"mlp": MLP, "cnn": CNN, "resnet": ResNet}
PLACEHOLDER_RATE = 0.5  # of dropout, in an architecture whose true rate comes with each call


def as_network(given: Network | Callable | str) -> Network | Factory:
    """A `Network`'s options, or else the factory of the user's own module."""
    if isinstance(given, Network):
        return given
    factory = as_factory(given, NETWORKS)
    if isinstance(factory.function, type) and issubclass(factory.function, Network):
        return choose(factory, Network, NETWORKS)
    return factory


def split_dropout_rate(network: Network | Factory) -> tuple[Network | Factory, float | None]:
    """A built-in network as one that all dropout rates share, and its own rate, if it has one."""
    if isinstance(network, Network) and type(network) in NETWORKS.values() and network.dropout:
        return network.replace(dropout=PLACEHOLDER_RATE), network.dropout
    return network, None
