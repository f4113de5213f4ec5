//! What each result code means for a flush.

use aerospike::{BatchOperation, ErrorKind, ResultCode as Code};
use coalescer_model::{Error, Outcome, Rejection};

pub enum Verdict {
    Done,
    /// The record is not as the call took it to be, and nothing was changed.
    Mismatch(Code),
    /// The client could not decode this record, or one before it in the reply.
    Undecodable,
    Failed(Outcome),
}

pub fn describe(error: &aerospike::Error) -> String {
    format!("Aerospike: {}", error.to_string().replace(['\n', '\t'], " "))
}

/// The client keeps only the text of each seed's failure, in which the code follows `Error`.
pub fn explain_connect(error: &aerospike::Error) -> Error {
    let why = describe(error);
    let logins =
        [Code::InvalidUser, Code::InvalidPassword, Code::ExpiredPassword, Code::InvalidCredential];
    let is_told = |code| [',', ':'].iter().any(|end| why.contains(&format!("Error {code}{end}")));
    if logins.into_iter().map(u8::from).any(is_told) {
        let remedy = "mend the user and password, in the URL or in [aerospike]";
        return Error::config(format_args!("{}; {remedy}", why.trim_end()));
    }
    Error::unavailable(why)
}

pub fn judge_all(rows: &[BatchOperation], call_error: Option<&aerospike::Error>) -> Vec<Verdict> {
    // A node refuses a whole call before it runs any row. The client notes that on the first alone.
    let refusals = [Code::BatchDisabled, Code::BatchMaxRequestsExceeded, Code::BatchQueuesFull];
    let errors = || rows.iter().filter_map(BatchOperation::error);
    let refusal = errors().find(|error| error.matches(&refusals));
    // Rows are also left without an answer where another node broke off.
    let refusal = refusal.filter(|_| !errors().any(|error| error.matches(&[Code::Timeout])));
    let judge = |row: &BatchOperation| match refusal {
        Some(error) if row.error().is_none() && row.result_code().is_none() => {
            Verdict::Failed(Outcome::Unavailable(describe(error)))
        }
        _ => judge(row, call_error),
    };
    rows.iter().map(judge).collect()
}

fn is_undecodable(error: &aerospike::Error) -> bool {
    std::iter::successors(Some(error), |error| error.cause())
        .any(|error| matches!(error.kind(), ErrorKind::InvalidUtf8(_) | ErrorKind::BadResponse))
}

/// `call_error` explains a row that has no result of its own.
fn judge(row: &BatchOperation, call_error: Option<&aerospike::Error>) -> Verdict {
    let why = || row.error().or(call_error).map_or_else(|| "Aerospike: no answer".into(), describe);
    let code = match (row.error(), row.result_code()) {
        (None, Some(Code::Ok)) => return Verdict::Done,
        (Some(error), _) if is_undecodable(error) => return Verdict::Undecodable,
        // With one record to a node, the client reports key busy as a timeout in doubt.
        (Some(error), _) if error.matches(&[Code::KeyBusy]) => Some(Code::KeyBusy),
        (Some(error), _) if !error.in_doubt() && !row.in_doubt() => error.server_result_code(),
        (None, Some(code)) if !row.in_doubt() => Some(code),
        _ => return Verdict::Failed(Outcome::InDoubt(why())),
    };
    let why = || match remedy(code, row.batch_record().key.set_name()) {
        Some(remedy) => format!("{}; {remedy}", why()),
        None => why(),
    };
    // Without a code or a doubt, the client never sent it.
    code.map_or_else(|| Verdict::Failed(Outcome::Unavailable(why())), |code| verdict(code, why))
}

/// For the codes whose own words name no cause.
fn remedy(code: Option<Code>, set: &str) -> Option<String> {
    Some(match code? {
        Code::FailForbidden => format!(
            "the set {set:?} is at its stop-writes-count or stop-writes-size, unless the nodes' \
             clocks differ or nsup-period was just set to 0"
        ),
        Code::ServerMemError => "the namespace is at a stop-writes limit; give it room".into(),
        Code::PartitionUnavailable => {
            "the record's node is down, or its access-address cannot be reached from here".into()
        }
        Code::RoleViolation => format!("the user needs the read-write role on the set {set:?}"),
        _ => return None,
    })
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
            Verdict::Mismatch(_) | Verdict::Undecodable => 'M',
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
