import subprocess
import sys

import grimp
import networkx as nx


def test_no_modules_import_each_other_in_a_circle():
    found = grimp.build_graph("onnxprune", cache_dir=None)
    # The package itself names the commands for type checkers, and imports them on first use.
    modules = found.modules - {"onnxprune"}
    imports = nx.DiGraph(
        (module, other)
        for module in modules
        for other in found.find_modules_directly_imported_by(module) & modules
    )
    assert [each for each in nx.strongly_connected_components(imports) if len(each) > 1] == []


def test_the_commands_load_no_slow_library_before_they_need_it():
    script = "import sys, onnxprune.commands.sparsify; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"scipy.linalg", "scipy.optimize", "av", "torch", "matplotlib"} & set(loaded)
