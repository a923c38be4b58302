"""Gather each parameter just before its first use, and release it after its last."""

from torch.fx import Graph

from collab.experimental import nodes


def gather_parameters(graph: Graph) -> None:
    output, order = graph.output_node(), nodes.order_of(graph)
    waits = []
    for placeholder in graph.find_nodes(op="placeholder"):
        parameter = placeholder.meta.get("parameter")
        # Forward hands the placeholder itself on to backward, which gathers for itself.
        users = [user for user in placeholder.users if user is not output]
        if parameter is None or not users:
            continue
        with graph.inserting_before(min(users, key=order.__getitem__)):
            nodes.insert(graph, nodes.gather, parameter)
            whole = nodes.insert(graph, nodes.wait, parameter)
        whole.meta["val"] = placeholder.meta.get("val")
        for user in users:
            user.replace_input_with(placeholder, whole)
        waits.append(whole)

    order = nodes.order_of(graph)
    for whole, last in [(whole, nodes.last_use(whole, order)) for whole in waits]:
        with graph.inserting_before(output if last is output else last.next):
            nodes.insert(graph, nodes.release, whole.meta["about"])
