//! What each result code means for a flush.

use aerospike::{BatchOperation, ResultCode as Code};

use crate::model::{Outcome, Rejection};

pub enum Verdict {
    Done,
    /// The record is not as the call took it to be, and nothing was changed.
    Mismatch(Code),
    Failed(Outcome),
}

pub fn describe(error: &aerospike::Error) -> String {
    format!("Aerospike: {}", error.to_string().replace(['\n', '\t'], " "))
}

/// `call_error` explains a row that has no result of its own.
pub fn judge(row: &BatchOperation, call_error: Option<&aerospike::Error>) -> Verdict {
    let why = || row.error().or(call_error).map_or_else(|| "Aerospike: no answer".into(), describe);
    let code = match (row.error(), row.result_code()) {
        (None, Some(Code::Ok)) => return Verdict::Done,
        // With one record to a node, the client reports key busy as a timeout in doubt.
        (Some(error), _) if error.matches(&[Code::KeyBusy]) => Some(Code::KeyBusy),
        (Some(error), _) if !error.in_doubt() && !row.in_doubt() => error.server_result_code(),
        (None, Some(code)) if !row.in_doubt() => Some(code),
        _ => return Verdict::Failed(Outcome::InDoubt(why())),
    };
    // Without a code or a doubt, the client never sent it.
    code.map_or_else(|| Verdict::Failed(Outcome::Unavailable(why())), |code| verdict(code, why))
}

fn verdict(code: Code, why: impl Fn() -> String) -> Verdict {
    Verdict::Failed(match code {
        Code::Ok => return Verdict::Done,
        Code::FilteredOut
        | Code::OpNotApplicable
        | Code::BinTypeError
        | Code::ParameterError
        | Code::BinNotFound
        | Code::BinExistsError
        | Code::ElementNotFound
        | Code::ElementExists
        | Code::KeyNotFoundError
        | Code::KeyExistsError
        | Code::GenerationError => return Verdict::Mismatch(code),
        // Others hold the record: queued writers, replication, a transaction, or a newer remote write.
        Code::KeyBusy
        | Code::XdrKeyBusy
        | Code::MrtBlocked
        | Code::MrtAlreadyLocked
        | Code::LostConflict => Outcome::Busy,
        Code::RecordTooBig => Outcome::Rejected(Rejection::new(
            "the record would be over the namespace's max-record-size",
        )),
        Code::BinNameTooLong | Code::KeyMismatch | Code::InvalidEncoding | Code::InvalidGeojson => {
            Outcome::Rejected(Rejection::new(why()))
        }
        // The master may have applied it before replication failed.
        Code::Timeout | Code::ServerError | Code::ClusterKeyMismatch | Code::Unknown(_) => {
            Outcome::InDoubt(why())
        }
        // Overload, stop-writes, a lost partition, credentials, quotas and editions: all can be mended.
        _ => Outcome::Unavailable(why()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_operator_can_mend_is_rejected() {
        let letter = |code: u8| match verdict(Code::from(code), String::new) {
            Verdict::Done => 'A',
            Verdict::Mismatch(_) => 'M',
            Verdict::Failed(Outcome::Busy) => 'B',
            Verdict::Failed(Outcome::Rejected(_)) => 'R',
            Verdict::Failed(Outcome::InDoubt(_)) => 'D',
            Verdict::Failed(_) => 'U',
        };
        let those = |wanted| Vec::from_iter((0..=u8::MAX).filter(|&code| letter(code) == wanted));
        assert_eq!((those('A'), those('B')), (vec![0], vec![14, 28, 32, 120, 126]));
        assert_eq!(those('R'), [13, 19, 21, 29, 160]);
        assert_eq!(
            [8, 9, 11, 18, 20, 22, 27, 80, 83, 250].map(letter),
            ['U', 'D', 'U', 'U', 'U', 'U', 'M', 'U', 'U', 'D']
        );
    }
}
