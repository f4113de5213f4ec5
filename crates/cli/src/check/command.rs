//! `coalescer check`.

use coalescer_model::{
    Config, Result,
    sink::{Finding, Severity},
};

use crate::{
    args::Check,
    output::{Success, print},
    serve,
};

/// Settings that cannot even be read are a finding too, so that `--json` always gives its report.
pub async fn run(config: Result<Config>, flags: Check) -> Result<Success> {
    let findings = match config {
        Ok(mut config) => {
            serve::configure(&mut config, flags.service);
            crate::check::run(config).await
        }
        Err(error) => vec![Finding::new(Severity::Failure, "settings", error)],
    };
    let count = |severity| findings.iter().filter(|it| it.severity == severity).count();
    let (failures, risks) = (count(Severity::Failure), count(Severity::Risk));
    if flags.json {
        print(serde_json::json!({"failures": failures, "risks": risks, "findings": findings}))?;
        return Ok(failures == 0);
    }
    for Finding { severity, subject, message, .. } in &findings {
        let mark = match severity {
            Severity::Fine => "ok",
            Severity::Risk => "risk",
            _ => "FAIL",
        };
        print(format_args!("{mark:<5} {subject}: {message}"))?;
    }
    print(format_args!("{failures} failure(s), {risks} risk(s)"))?;
    Ok(failures == 0)
}
