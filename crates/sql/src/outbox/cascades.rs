//! MySQL's foreign keys, which change rows without firing triggers.

use coalescer_model::{Error, Result};

use super::{
    database::{Cells, Database},
    flavor::Flavor::Mysql,
};

/// What a counter's triggers on its target must make up for.
#[derive(Default)]
pub struct Links {
    /// A foreign key leads from the counter's key to the target's.
    pub leads_to_target: bool,
    /// That one deletes or changes rows of the source.
    pub changes_source: bool,
    /// Some foreign key deletes rows of the target.
    pub removes_target: bool,
}

/// For each: its name, its rules for a delete and an update, its columns, and the table and the
/// columns that it leads to.
async fn foreign_keys(db: &dyn Database, table: &str) -> Result<Vec<Cells>> {
    let sql = format!(
        "SELECT r.constraint_name, delete_rule, update_rule, group_concat(column_name ORDER BY ordinal_position),
             r.referenced_table_name, group_concat(referenced_column_name ORDER BY ordinal_position)
         FROM information_schema.referential_constraints AS r JOIN information_schema.key_column_usage AS k
             ON k.constraint_schema = database() AND k.table_name = {0} AND k.constraint_name = r.constraint_name
             AND k.referenced_column_name IS NOT NULL
         WHERE r.constraint_schema = database() AND r.table_name = {0} GROUP BY 1, 2, 3, 5",
        Mysql.text(table)
    );
    db.look(sql).await
}

/// `link` is the counter's key, its target, and that one's key. Any other foreign key that would
/// change a count is refused.
pub async fn find(
    db: &dyn Database,
    source: &str,
    link: (String, &str, String),
    watched: &[&String],
) -> Result<Links> {
    let removes_target = foreign_keys(db, link.1).await?.iter().any(|it| it.text(1) == "CASCADE");
    let mut links = Links { removes_target, ..Links::default() };
    for key in foreign_keys(db, source).await? {
        let changes =
            [1, 2].iter().any(|&rule| !["RESTRICT", "NO ACTION"].contains(&key.text(rule)));
        let is_watched = key.text(3).split(',').any(|it| watched.iter().any(|own| *own == it));
        if (key.text(3), key.text(4), key.text(5)) == (&link.0, link.1, &link.2) {
            links.leads_to_target = true;
            links.changes_source |= changes;
        } else if key.text(1) == "CASCADE" || is_watched && changes {
            return Err(Error::config(format_args!(
                "the foreign key {:?} changes its rows without firing triggers; make it RESTRICT, \
                 and have the application change them",
                key.text(0)
            )));
        }
    }
    Ok(links)
}
