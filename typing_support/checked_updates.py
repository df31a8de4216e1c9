"""A mypy plugin that gives `RecordModel.updated` the fields of the record as its keyword parameters."""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED_OPT, ARG_STAR2, CallExpr, Var
from mypy.plugin import MethodSigContext, Plugin
from mypy.types import FunctionLike, Instance, TypeVarType, get_proper_type

RECORD_MODEL = "tritongen.records.base.RecordModel"


def signature_from_fields(context: MethodSigContext) -> FunctionLike:
    record = get_proper_type(context.type)
    if isinstance(record, TypeVarType):
        record = get_proper_type(record.upper_bound)
    if not isinstance(record, Instance) or not record.type.has_base(RECORD_MODEL):
        return context.default_signature
    if isinstance(context.context, CallExpr) and ARG_STAR2 in context.context.arg_kinds:
        return context.default_signature  # The keys of a mapping are known only at run time, which checks them.
    fields = {
        name: symbol.node.type
        for base in reversed(record.type.mro)
        if base.has_base(RECORD_MODEL)
        for name, symbol in base.names.items()
        if isinstance(symbol.node, Var) and not symbol.node.is_classvar and not symbol.node.is_inferred
    }
    return context.default_signature.copy_modified(
        arg_names=list(fields), arg_types=list(fields.values()), arg_kinds=[ARG_NAMED_OPT] * len(fields)
    )


class CheckedUpdates(Plugin):
    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], FunctionLike] | None:
        return signature_from_fields if fullname.endswith(".updated") else None


def plugin(_version: str) -> type[Plugin]:
    return CheckedUpdates
