//! One fetch: who kedge says it is, and which servers it believes.
//!
//! Credentials and trust files are read for each fetch, so that replacing one needs no restart.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::path::Path;

use git2::cert::Cert;
use git2::{
    AutotagOption, CertificateCheckStatus, Cred, CredentialType, Direction, ErrorClass, ErrorCode,
    FetchOptions, Oid, ProxyOptions, RemoteCallbacks, RemoteRedirect, Repository,
};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use secrecy::ExposeSecret;
use tokio_util::sync::CancellationToken;
use zeroize::Zeroizing;

use super::config::{Location, SourceConfig};
use super::mirror::Failure;
use super::{known_hosts, one_line, read_secret, read_text};
use kedge_base::problem::Problem;

/// One name whatever the branch, so that a change of branch cannot clash with an old name.
const TRACKING_REF: &str = "refs/remotes/origin/site";

struct Session<'a> {
    config: &'a SourceConfig,
    location: &'a Location,
    cancelled: &'a CancellationToken,
    /// Why a callback stopped the fetch. libgit2 would replace its message.
    refusal: RefCell<Option<Problem>>,
}

pub fn cannot_fetch(config: &SourceConfig, cause: impl Display) -> Problem {
    Problem::new(format!("cannot fetch {}: {cause}", config.url))
}

/// Brings the branch into `clone`, and gives its head.
pub fn fetch(
    clone: &Repository,
    config: &SourceConfig,
    location: &Location,
    cancelled: &CancellationToken,
) -> Result<Oid, Failure> {
    if matches!(location, Location::Local(path) if !path.exists()) {
        return Err(cannot_fetch(config, "there is no such directory").into());
    }
    let session = Session {
        config,
        location,
        cancelled,
        refusal: RefCell::default(),
    };
    let mut remote = clone
        .remote_anonymous(&config.url)
        .map_err(|error| session.explain(&error))?;
    let connection =
        remote.connect_auth(Direction::Fetch, Some(session.callbacks()), Some(proxy()));
    let mut connection = connection.map_err(|error| session.explain(&error))?;
    let branch = config.branch_ref();
    let head = connection
        .list()?
        .iter()
        .find(|head| head.name() == branch)
        .map(|head| head.oid());
    let head = head.ok_or_else(|| {
        cannot_fetch(config, format!("it has no branch `{}`", config.branch))
            .hint("push one, or set `source.branch`")
    })?;
    let mut options = FetchOptions::new();
    options
        .remote_callbacks(session.callbacks())
        .proxy_options(proxy())
        .follow_redirects(RemoteRedirect::None);
    options
        .download_tags(AutotagOption::None)
        .update_fetchhead(false);
    match connection.remote().fetch(
        &[format!("+{branch}:{TRACKING_REF}")],
        Some(&mut options),
        None,
    ) {
        Ok(()) => Ok(head),
        Err(error) if session.is_remote(&error) => Err(session.explain(&error).into()),
        Err(error) => Err(error.into()),
    }
}

/// Obeys `https_proxy` and `no_proxy`, as git does.
fn proxy() -> ProxyOptions<'static> {
    let mut options = ProxyOptions::new();
    options.auto();
    options
}

impl Session<'_> {
    fn callbacks(&self) -> RemoteCallbacks<'_> {
        let mut callbacks = RemoteCallbacks::new();
        let offered = Cell::new(false);
        callbacks
            .credentials(move |_, user, kinds| self.note(self.credentials(user, kinds, &offered)));
        callbacks
            .certificate_check(|certificate, host| self.note(self.check_server(certificate, host)));
        callbacks.transfer_progress(|_| !self.cancelled.is_cancelled());
        callbacks
    }

    fn note<T>(&self, outcome: Result<T, Problem>) -> Result<T, git2::Error> {
        outcome.map_err(|problem| {
            self.refusal.replace(Some(problem));
            git2::Error::from_str("refused")
        })
    }

    fn is_remote(&self, error: &git2::Error) -> bool {
        use ErrorClass::{Callback, Http, Net, Ssh, Ssl};
        self.refusal.borrow().is_some()
            || matches!(error.class(), Net | Ssl | Ssh | Http | Callback)
    }

    fn explain(&self, error: &git2::Error) -> Problem {
        if let Some(refusal) = self.refusal.take() {
            return Problem {
                hint: refusal.hint.clone(),
                ..cannot_fetch(self.config, refusal.headline())
            };
        }
        let problem = cannot_fetch(self.config, one_line(error.message()));
        match (error.class(), error.code()) {
            (ErrorClass::Ssh, ErrorCode::Certificate) => {
                problem.hint("list its keys in `source.knownHostsFile`")
            }
            (ErrorClass::Ssl, _) if error.message().contains("certificate") => {
                problem.hint("if the server has a private CA, name it in `source.caFile`")
            }
            (ErrorClass::Config, _) if error.message().contains("is not owned by") => {
                problem.hint(format!(
                    "if you trust its owner, run `git config --system --add safe.directory {}`",
                    self.config.url.trim_start_matches("file://")
                ))
            }
            _ => problem,
        }
    }

    /// libgit2 asks again for as long as the server refuses, so being asked twice is the refusal.
    fn credentials(
        &self,
        user: Option<&str>,
        kinds: CredentialType,
        offered: &Cell<bool>,
    ) -> Result<Cred, Problem> {
        let user = user
            .filter(|user| !user.is_empty())
            .or(self.config.username.as_deref())
            .unwrap_or("git");
        let (what, setting, file) = match self.location {
            Location::Ssh { .. } => ("SSH key", "sshKeyFile", &self.config.ssh_key_file),
            _ => ("token", "tokenFile", &self.config.token_file),
        };
        let unusable =
            |_| Problem::new(format!("the user name or the {what} holds a NUL character"));
        if kinds == CredentialType::USERNAME {
            return Cred::username(user).map_err(unusable);
        }
        let Some(file) = file else {
            return Err(Problem::new("the server asks who is fetching")
                .hint(format!("set `source.{setting}`")));
        };
        if offered.replace(true) {
            let problem = Problem::new(format!(
                "the server refused the {what} in {}",
                file.display()
            ));
            return Err(problem.hint(
                "check that it may read the repository, has not expired and needs no passphrase",
            ));
        }
        if !matches!(self.location, Location::Ssh { .. }) {
            return Cred::userpass_plaintext(user, read_secret(file)?.expose_secret())
                .map_err(unusable);
        }
        let text = read_text(file)?;
        if !text.contains("PRIVATE KEY-----") {
            return Err(Problem::new("holds no SSH private key").in_file(file.display()));
        }
        let lines: Vec<&str> = text.trim().lines().chain([""]).collect();
        Cred::ssh_key_from_memory(user, None, &Zeroizing::new(lines.join("\n")), None)
            .map_err(unusable)
    }

    /// Without a file of its own, the verdict is libgit2's: the system's roots, or
    /// `~/.ssh/known_hosts`.
    fn check_server(
        &self,
        certificate: &Cert,
        host: &str,
    ) -> Result<CertificateCheckStatus, Problem> {
        match (
            self.location,
            &self.config.known_hosts_file,
            &self.config.ca_file,
        ) {
            (Location::Ssh { port }, Some(file), _) => {
                let key = certificate
                    .as_hostkey()
                    .and_then(|key| key.hostkey())
                    .unwrap_or_default();
                known_hosts::check(&read_text(file)?, host, *port, key)
                    .map_err(|error| error.in_file(file.display()))?;
            }
            (Location::Web, _, Some(file)) => {
                check_certificate(
                    file,
                    certificate
                        .as_x509()
                        .map(|leaf| leaf.data())
                        .unwrap_or_default(),
                    host,
                )?;
            }
            _ => return Ok(CertificateCheckStatus::CertificatePassthrough),
        }
        Ok(CertificateCheckStatus::CertificateOk)
    }
}

/// libgit2 shows only the server's own certificate, so `file` must hold its issuer, or that very
/// certificate.
fn check_certificate(file: &Path, leaf: &[u8], host: &str) -> Result<(), Problem> {
    let leaf = CertificateDer::from(leaf);
    let trusted: Vec<_> = CertificateDer::pem_slice_iter(read_text(file)?.as_bytes())
        .flatten()
        .collect();
    if trusted.contains(&leaf) {
        return Ok(());
    }
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(trusted);
    let provider = kedge_sys::crypto::provider();
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
    let verifier =
        verifier.map_err(|_| Problem::new("holds no PEM certificate").in_file(file.display()))?;
    let name = ServerName::try_from(host).map_err(|error| Problem::new(error.to_string()))?;
    verifier
        .verify_server_cert(&leaf, &[], &name, &[], UnixTime::now())
        .map(drop)
        .map_err(|error| {
            Problem::new(format!("the server's certificate is not trusted: {error}")).hint(format!(
                "{} must hold the CA that issued it, even if that is an intermediate",
                file.display()
            ))
        })
}
