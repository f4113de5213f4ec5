//! Tables as Markdown on standard output, and charts as SVG beside the build.

use std::fmt::Write;

const ROUNDS: usize = 3;

/// Runs both sides in turn a few times, and gives the round with the median ratio.
pub async fn median(mut round: impl AsyncFnMut() -> (f64, f64)) -> (f64, f64) {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(round().await);
    }
    rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    rounds[ROUNDS / 2]
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

fn rate(value: f64) -> String {
    if value >= 1e6 { format!("{:.2} M", value / 1e6) } else { format!("{:.1} k", value / 1e3) }
}

/// Rates of coalescer and of a peer.
pub struct Table(Vec<(String, f64, String, f64)>);

impl Table {
    pub fn new() -> Self {
        println!(
            "| Load | coalescer, a second | Peer | Peer, a second | Ratio | Target |\n|---|--:|---|--:|--:|---|"
        );
        Self(Vec::new())
    }

    pub fn row(&mut self, load: &str, peer: &str, (own, other): (f64, f64), target: Option<f64>) {
        let target = target
            .map_or(String::new(), |least| format!("{least}, {}", verdict(own / other >= least)));
        println!(
            "| {load} | {} | {peer} | {} | {:.2} | {target} |",
            rate(own),
            rate(other),
            own / other
        );
        self.0.push((load.into(), own, peer.into(), other));
    }

    /// Each pair of bars has a scale of its own.
    pub fn chart(&self, name: &str) {
        let height = 58 * self.0.len() + 12;
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="12"><rect width="720" height="{height}" fill="white"/>"#
        );
        for ((load, own, peer, other), top) in self.0.iter().zip((20..).step_by(58)) {
            write!(svg, r#"<text x="10" y="{top}" font-weight="bold">{load}</text>"#).unwrap();
            for (y, value, label, colour) in
                [(top + 6, own, "coalescer", "#1d63d8"), (top + 22, other, &**peer, "#9aa3b4")]
            {
                let width = (400.0 * value / own.max(*other)).max(1.0);
                write!(
                    svg,
                    r#"<rect x="10" y="{y}" width="{width:.0}" height="13" fill="{colour}"/>"#
                )
                .unwrap();
                writeln!(
                    svg,
                    r#"<text x="{:.0}" y="{}">{}/s {label}</text>"#,
                    width + 16.0,
                    y + 11,
                    rate(*value)
                )
                .unwrap();
            }
        }
        let path = format!("{}/{name}.svg", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&path, svg + "</svg>\n").unwrap();
        eprintln!("chart: {path}");
    }
}
