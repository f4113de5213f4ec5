//! Holds, settles and periods, one request at a time and in the plainest way.

use std::collections::BTreeMap;

use coalescer_model::Millis;

pub const BUDGET: i64 = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Add,
    Limited,
    Hold {
        id: u32,
        ttl: Millis,
    },
    /// With an amount of 0, it has no operation.
    Settle {
        id: u32,
    },
}

/// It adds its amount to `spend`, which is reset each minute, and to `total`, which is not.
#[derive(Clone, Debug)]
pub struct Request {
    pub keys: Vec<i64>,
    pub verb: Verb,
    pub amount: i64,
    /// By the clock of the instance that has accepted it.
    pub minute: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Row {
    pub spend: i64,
    pub total: i64,
    pub minute: Option<i64>,
    /// Each with its amount, its deadline and its minute.
    pub open: BTreeMap<u32, (i64, Millis, i64)>,
    settled: Vec<u32>,
}

impl Row {
    fn undo(&mut self, id: u32) {
        if let Some((amount, _, minute)) = self.open.remove(&id) {
            self.total -= amount;
            self.spend -= if self.minute == Some(minute) { amount } else { 0 };
        }
    }

    pub fn expire(&mut self, now: Millis) {
        let due = Vec::from_iter(self.open.iter().filter(|it| it.1.1 <= now).map(|it| *it.0));
        due.into_iter().for_each(|id| self.undo(id));
    }

    fn add(&mut self, request: &Request, is_limited: bool) {
        match self.minute {
            Some(minute) if minute < request.minute => {
                (self.spend, self.minute) = (0, Some(request.minute))
            }
            None => self.minute = Some(request.minute),
            Some(_) => {}
        }
        self.total += request.amount;
        if is_limited || self.minute == Some(request.minute) {
            self.spend += request.amount;
        }
    }

    /// Says whether it is within its limit.
    fn run(&mut self, request: &Request, now: Millis) -> bool {
        match request.verb {
            Verb::Add => self.add(request, false),
            Verb::Hold { id, .. } | Verb::Settle { id } if self.settled.contains(&id) => {}
            Verb::Hold { id, ttl } if let Some(open) = self.open.get_mut(&id) => {
                open.1 = open.1.max(now + ttl)
            }
            Verb::Limited | Verb::Hold { .. } => {
                self.add(request, true);
                if let Verb::Hold { id, ttl } = request.verb {
                    self.open.insert(id, (request.amount, now + ttl, self.minute.unwrap()));
                }
                return self.spend <= BUDGET;
            }
            Verb::Settle { id } => {
                self.undo(id);
                self.settled.push(id);
                if request.amount != 0 {
                    self.add(request, false);
                }
            }
        }
        true
    }
}

/// Gives whether it was granted, if it could be denied.
pub fn run(rows: &mut BTreeMap<i64, Row>, request: &Request, now: Millis) -> Option<bool> {
    rows.values_mut().for_each(|row| row.expire(now));
    let mut trial = rows.clone();
    let is_granted =
        request.keys.iter().all(|key| trial.entry(*key).or_default().run(request, now));
    if is_granted {
        *rows = trial;
    }
    matches!(request.verb, Verb::Limited | Verb::Hold { .. }).then_some(is_granted)
}
