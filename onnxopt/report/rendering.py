"""Render a report as a page. The code for that is imported only when a page is wanted."""

from onnxopt.report import Data


def optimization_page(report: Data) -> str:
    from onnxopt.report.pages import optimization

    render = optimization.folder_page if "models" in report else optimization.optimization_page
    return render(report)


def diff_page(data: Data) -> str:
    from onnxopt.report.pages import diff

    return diff.diff_page(data)


def plan_page(data: Data) -> str:
    from onnxopt.report.pages import plan

    return plan.plan_page(data)
