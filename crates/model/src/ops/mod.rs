//! The operations on one value, a file for each kind of value: how two merge, what one does, and
//! its bytes and JSON. `Change` only picks among them.

pub mod arithmetic;
pub mod distinct;
pub mod list;
pub mod packed;
pub mod set;
