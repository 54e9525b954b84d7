//! A cluster's secrets, and the client certificates that they sign.

mod authority;
mod bundle;
mod credentials;
mod recover;

pub use bundle::{Bundle, ServiceAccountKey};
pub use credentials::Credentials;
