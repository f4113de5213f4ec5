//! A patch, spelled out again as the operations that callers know.

use crate::{Append, Change, Entries, Name, Number, Patch, Sketch, Value, ops::set};

pub enum Op<'a> {
    Set(&'a Value),
    SetIfAbsent(&'a Value),
    Unset,
    Incr(Number),
    Min(Number),
    Max(Number),
    Append(&'a Append),
    Add(Vec<&'a Name>),
    Remove(Vec<&'a Name>),
    Distinct(&'a Sketch),
}

impl Op<'_> {
    /// As JSON spells it.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Set(_) => "set",
            Self::SetIfAbsent(_) => "set_if_absent",
            Self::Unset => "unset",
            Self::Incr(_) => "incr",
            Self::Min(_) => "min",
            Self::Max(_) => "max",
            Self::Append(_) => "append",
            Self::Add(_) => "add",
            Self::Remove(_) => "remove",
            Self::Distinct(_) => "distinct",
        }
    }
}

impl Patch {
    /// Visits its own operations in order. Where a path has several, they are meant as one step.
    #[doc(hidden)]
    pub fn each_op<'a>(&'a self, mut visit: impl FnMut(&[&'a Name], Op<'a>)) {
        walk(&self.fields, &mut Vec::new(), &mut visit);
    }
}

fn walk<'a>(
    entries: &'a Entries,
    path: &mut Vec<&'a Name>,
    visit: &mut impl FnMut(&[&'a Name], Op<'a>),
) {
    for (name, change) in entries.iter() {
        path.push(name);
        for step in change.steps() {
            match step {
                Change::Put(Value::Null) => visit(path, Op::Unset),
                Change::Put(value) => visit(path, Op::Set(value)),
                Change::Default(value) => visit(path, Op::SetIfAbsent(value)),
                Change::Add(by) => visit(path, Op::Incr(Number::Int((*by).into()))),
                Change::Number(step) => {
                    let step = step.get();
                    let [add, low, high] = step.operands();
                    let ops = [add.map(Op::Incr), low.map(Op::Max), high.map(Op::Min)];
                    ops.into_iter().flatten().for_each(|op| visit(path, op));
                }
                Change::Append(append) => visit(path, Op::Append(append)),
                Change::Members(members) => {
                    let (added, removed) =
                        (set::chosen(members, true), set::chosen(members, false));
                    if !added.is_empty() {
                        visit(path, Op::Add(added));
                    }
                    if !removed.is_empty() {
                        visit(path, Op::Remove(removed));
                    }
                }
                Change::Distinct(sketch) => visit(path, Op::Distinct(sketch)),
                Change::Map(entries) => walk(entries, path, visit),
                Change::Steps(_) => {}
            }
        }
        path.pop();
    }
}
