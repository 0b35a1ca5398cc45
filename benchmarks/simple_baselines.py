"""What a few lines of scikit-learn or torch do with the same labels."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize, scale
from sklearn.utils.extmath import randomized_svd

from robustopt_graph.propagation import as_tensor, smoothing_matrix


class Baselines:
    """Words get TF-IDF, and an SVD to 256 before they spread. Without features, an SVD of links."""

    def __init__(self, graph):
        self.step, x = smoothing_matrix(graph), graph.features
        if x is None:
            own = x = normalize(randomized_svd(self.step, 64, n_iter=7, random_state=0)[0])
        elif sp.issparse(x) and x.shape[1] > 256:
            own = TfidfTransformer().fit_transform(x)
            x = own @ randomized_svd(own, 256, n_iter=2, random_state=0)[2].T
        else:
            own = x = scale(x.toarray() if sp.issparse(x) else x) / x.shape[1] ** 0.5
        self.x = x
        near = self.step @ x
        far = self.step @ near
        self.linear = {"logistic": own, "SGC": far, "[X, AX, A²X]": np.hstack([x, near, far])}
        self.columns = np.column_stack([x[:, :24], near[:, :24], graph.degree])

    def predictions(self, examples, y, tests):
        found = {}
        for name, x in self.linear.items():
            fitted = LogisticRegression(C=10, tol=1e-3 if len(y) < 500 else 3e-4).fit(
                x[examples], y
            )
            found[name] = fitted.predict(x[tests])
        seeds = np.zeros((self.step.shape[0], y.max() + 1), np.float32)
        seeds[examples, y] = 1
        spread = seeds
        for _ in range(30):
            spread = 0.9 * (self.step @ spread) + 0.1 * seeds
        found["propagation"] = spread[tests].argmax(1)
        trees = HistGradientBoostingClassifier(
            max_iter=min(60, 400 // (y.max() + 1)),
            learning_rate=0.15,
            min_samples_leaf=min(20, 1 + len(y) // 20),
            l2_regularization=1,
            max_bins=63,
            early_stopping=False,
        )
        found["trees"] = trees.fit(self.columns[examples], y).predict(self.columns[tests])
        inputs = torch.tensor(self.x).float(), torch.tensor(self.step @ self.x).float()
        found["MLP"] = two_layers(inputs[0], None, examples, y, tests)
        found["GCN"] = two_layers(inputs[1], self.step, examples, y, tests)
        return found


def two_layers(x, step, examples, y, tests):
    """Train a network with 64 hidden units. With a step, each layer also propagates over links."""

    def reader(nodes):
        """Keep only the rows that these nodes' outputs depend on."""
        if step is None:
            return lambda: network(x[nodes])
        used = np.unique(step[nodes].indices)
        rows, last = x[used], as_tensor(sp.csr_array(step[nodes][:, used]))
        return lambda: last @ network(rows)

    torch.manual_seed(0)
    x = x / x.norm(dim=1).mean() * 4
    layers = torch.nn.Linear(x.shape[1], 64), torch.nn.ReLU(), torch.nn.Linear(64, y.max() + 1)
    network, outputs = torch.nn.Sequential(*layers), reader(examples)
    adam = torch.optim.Adam(network.parameters(), 0.02, weight_decay=5e-4)
    for _ in range(60):
        adam.zero_grad()
        F.cross_entropy(outputs(), torch.from_numpy(y)).backward()
        adam.step()
    return reader(tests)().argmax(1).numpy()
