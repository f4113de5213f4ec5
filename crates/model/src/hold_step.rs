//! The steps in the life of a hold.

use crate::{Millis, Text, layouts};

/// What an update does with a hold, besides its changes.
#[derive(Clone, Debug, PartialEq)]
pub enum HoldStep {
    /// Its time runs from when it is granted.
    Take {
        id: Text,
        ttl: Millis,
    },
    /// A local answer has granted it. One that is not new renews another.
    Granted {
        id: Text,
        until: Millis,
        is_new: bool,
    },
    Settle {
        id: Text,
    },
    /// Ends those that are due, and nothing else. They stay counted unless it `undoes` them.
    Expire {
        undoes: bool,
    },
}

impl HoldStep {
    pub fn id(&self) -> Option<&Text> {
        match self {
            Self::Take { id, .. } | Self::Granted { id, .. } | Self::Settle { id } => Some(id),
            Self::Expire { .. } => None,
        }
    }

    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>() + self.id().map_or(0, |id| id.len())
    }
}

layouts! {
    enum HoldStep {
        0 => Take { id, ttl },
        1 => Granted { id, until, is_new },
        2 => Settle { id },
        3 => Expire { undoes },
    }
}
