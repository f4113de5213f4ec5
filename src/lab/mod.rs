//! What measures and tests the product, and lies in none of its paths.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(all(test, feature = "conformance"))]
mod simulation;
