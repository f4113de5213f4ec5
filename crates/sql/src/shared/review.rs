//! What a start and `coalescer check` say of a mapped table.

use coalescer_model::{
    config::OnMissing,
    sink::{Finding, Severity},
};

use super::{Column, Initial, Mapped, Origin, Schema};

/// Fails a table that cannot be used as it is set, and warns of what may surprise later.
pub fn review(mapped: &Mapped, schema: &Schema) -> Finding {
    let (severity, message) = match (failure(schema), risk_for_new_rows(schema)) {
        (Some(failure), _) => (Severity::Failure, failure),
        (_, Some(risk)) if schema.creates_rows() => (Severity::Risk, risk),
        _ => {
            let fields = fields(schema, |column| column.rights.update);
            (Severity::Fine, format!("maps to {}, with the fields {fields}", schema.name))
        }
    };
    Finding::new(severity, format_args!("tables.{}", mapped.name), message)
}

/// For a table without a `key`, where the store has a table of its name.
pub fn namesake(keyless: &Mapped) -> Finding {
    let message = "the store has a table of this name, but without a key its updates would go to \
                   coalescer_records; give it a key, or set strict_tables = false if you mean that";
    Finding::new(Severity::Failure, format_args!("tables.{}", keyless.name), message)
}

fn fields(schema: &Schema, is_wanted: impl Fn(&Column) -> bool) -> String {
    let wanted = schema.fields.iter().filter(|(_, column)| is_wanted(column));
    Vec::from_iter(wanted.map(|(field, _)| &**field)).join(", ")
}

/// Why a start must not go on with this table.
pub fn failure(schema: &Schema) -> Option<String> {
    let all =
        Vec::from_iter([lack_of_rights(schema), lack_of_choice(schema)].into_iter().flatten());
    (!all.is_empty()).then(|| all.join("; "))
}

fn lack_of_choice(schema: &Schema) -> Option<String> {
    let sign = schema.sign_of_an_owner().filter(|_| schema.on_missing == OnMissing::Unset)?;
    Some(format!(
        "{} is no plain tally, since {sign}, so set on_missing for an update whose row does not \
         exist: \"skip\" if your application makes and deletes these rows, \"dead_letter\" to keep \
         such updates for a look, or \"create\" if an update is to make the row",
        schema.name
    ))
}

fn lack_of_rights(schema: &Schema) -> Option<String> {
    let may_select = schema.key.iter().all(|column| column.rights.select);
    let may_update = schema.key.iter().chain(schema.fields.values()).any(|it| it.rights.update);
    let missing = match (may_select, may_update) {
        (true, true) => return None,
        (true, false) => "UPDATE",
        (false, true) => "SELECT",
        (false, false) => "SELECT, UPDATE",
    };
    Some(schema.grant(missing, []))
}

fn risk_for_new_rows(schema: &Schema) -> Option<String> {
    if !schema.key.iter().all(|column| column.rights.insert) {
        let grant = schema.grant("INSERT", []);
        return Some(format!(
            "updates to missing rows will wait: {grant}, or set on_missing = \"skip\""
        ));
    }
    if schema.key.iter().any(|it| matches!(it.origin, Origin::Serial | Origin::Identity)) {
        let risk = "a sequence makes the keys, and a row that an update creates ahead of it \
                    will make a later INSERT fail; set on_missing to \"skip\" or \"dead_letter\"";
        return Some(risk.into());
    }
    let needed = fields(schema, |column| {
        column.is_required && column.initial == Initial::Null && column.origin == Origin::Writer
    });
    (!needed.is_empty() && !schema.traits.has_before_trigger).then(|| {
        format!(
            "an update to a missing row becomes a dead letter unless it sets {needed}; \
             give each a default, or set on_missing = \"skip\""
        )
    })
}
