//! A version as it stands in Git, and where newer ones are published.

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pin {
    pub path: String,
    /// The top-level key whose `version` it is. None in a file that holds only the version.
    pub key: Option<&'static str>,
    pub version: String,
    pub upstream: Upstream,
    /// The cluster that has this version in place of the others'.
    pub only_for: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upstream {
    Talos,
    Kubernetes,
    Repository { url: String, chart: String },
    Registry { reference: String, plain_http: bool },
}
