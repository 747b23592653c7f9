"""The sections of G1, G2 and S14."""

from explorank.evaluation.analysis.item_space import CategoryClusters, ClusteringTendency, DistanceAgreement
from explorank.evaluation.report import plots
from explorank.evaluation.report.formatting import (
    Answer,
    Table,
    format_correlation,
    format_fixed,
    format_interval,
    format_list,
    format_p_value,
    state_finding,
)
from explorank.evaluation.report.sections import Section

_MAX_PLOTS = 6


def present_perceived_distances(result: DistanceAgreement) -> Section:
    """Present G1."""
    judged_tests = [test for test in result.tests if test.a == result.judged]
    best = max(judged_tests, key=lambda test: test.r)
    answer = state_finding(
        best.p if best.r > 0 else 1,
        effect=f"the judged distances (“{best.a}”) correlate with “{best.b}” ({format_correlation(best.r)})",
        no_effect=f"the judged distances (“{best.a}”) do not clearly agree with any other distances",
        test_count=len(judged_tests),
    )
    rows = [
        [
            f"{test.a} and {test.b}",
            format_fixed(test.r, 3),
            format_interval(*test.interval),
            format_p_value(test.p),
            f"{test.pairs:,}",
        ]
        for test in result.tests
    ]
    return Section(
        answer=answer,
        details=["A model can generalise as users do only if its features reflect perceived similarity."],
        panels=[
            plots.plot_scatter(
                f"{test.a} against {test.b}", test.points, x_label=test.b, y_label=test.a, fit_line=True
            )
            for test in result.tests[:_MAX_PLOTS]
        ],
        tables=[Table(["Distances", "r", "95% interval", "p", "Pairs"], rows)],
        method=f"Two-sided Mantel test with Pearson's r and {best.permutations:,} permutations. Intervals "
        "are from a jackknife over the judged items. Each point is a pair of items.",
    )


def present_clustering_tendency(result: ClusteringTendency) -> Section:
    """Present G2."""
    low, high = result.interval
    pattern = "approximately uniformly distributed"
    if low > 0.5:
        pattern = "clustered" if result.hopkins > 0.75 else "weakly clustered"
    elif high < 0.5:
        pattern = "more regularly spaced than uniform random points"
    hopkins = format_fixed(result.hopkins, 2)
    x_label, y_label = result.axes
    row = ["Hopkins", format_fixed(result.hopkins, 3), format_interval(low, high)]
    return Section(
        answer=Answer(f"The items are {pattern} in feature space (Hopkins statistic {hopkins})."),
        details=[
            "The statistic is 0.5 for uniform random points and 1 for tight clusters. A single dense cluster "
            "scores as high as several separate ones."
        ],
        panels=[
            plots.plot_scatter("Items in two dimensions", result.points, x_label=x_label, y_label=y_label)
        ],
        tables=[Table(["Statistic", "Mean", "Central 95% of samples"], [row])],
        method=f"Nearest-neighbour distances among {result.items:,} items, compared with those of points "
        f"drawn uniformly from the features' ranges. The plot shows {len(result.points):,} items, on the "
        "first two principal components if there are more than two features.",
    )


def present_category_clusters(result: CategoryClusters) -> Section:
    """Present S14."""
    cluster_count = len(result.clusters)
    separation = "well" if result.silhouette > 0.5 else "weakly" if result.silhouette > 0.25 else "barely"
    dendrogram = plots.plot_dendrogram(
        "Dendrogram of categories", result.linkage, names=result.categories, cluster_count=cluster_count
    )
    scree = plots.plot_scree(
        "Dispersion by number of clusters",
        result.scree,
        cluster_count=cluster_count,
        row_count=dendrogram.row_count,
    )
    rows = [[format_list(names), str(len(names))] for names in result.clusters]
    return Section(
        answer=Answer(
            f"Based on {result.source}, the {len(result.categories)} most chosen categories form "
            f"{cluster_count} {separation} separated clusters."
        ),
        details=[
            f"The silhouette score is {format_fixed(result.silhouette, 2)}, where 0 is no structure and 1 is "
            "perfect separation."
        ],
        panels=[dendrogram, scree],
        tables=[Table(["Categories", "Size"], rows, "Clusters")],
        method=f"Ward's hierarchical clustering on {result.source}, cut at the highest silhouette score.",
    )
