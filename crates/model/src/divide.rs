//! What can be told of a patch's updates from the patch alone.

use crate::{Entries, Patch, Question};

#[doc(hidden)]
impl Patch {
    /// Its own changes, then each question by itself and what came after it.
    pub fn steps(&self) -> Vec<Self> {
        let mut steps = vec![self.own_changes()];
        for question in self.questions() {
            let mut alone = Self::default();
            alone.push_question(Question { after: Self::default(), ..question.clone() });
            steps.extend([alone, question.after.clone()]);
        }
        steps.retain(|step| !step.is_empty());
        steps
    }

    /// A patch for each field, unless it does more than change fields.
    pub fn by_field(self) -> Vec<Self> {
        if self.delete || self.asks() || !self.is_timeless() {
            return vec![self];
        }
        let (mut all, Self { has_defaults, period, .. }) = (Vec::new(), &self);
        let like = Self { has_defaults: *has_defaults, period: period.clone(), ..Self::default() };
        self.fields.drain(|name, change| {
            all.push(Self { fields: Entries::One(name, change), ..like.clone() })
        });
        all
    }

    /// Whether two single updates differ only in who has asked.
    pub fn does_the_same(&self, other: &Self) -> bool {
        match (self.questions(), other.questions()) {
            ([own], [its]) => Question { asker: its.asker, ..own.clone() } == *its,
            _ => self == other,
        }
    }
}
