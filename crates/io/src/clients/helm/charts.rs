//! Getting a chart, apart from installing it: a repository that is down is worth another try, and a
//! bad chart is not.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use secrecy::ExposeSecret;
use serde_json::json;
use url::Url;

use super::program::{Error, Program, Run};
use kedge_base::problem::Problem;
use kedge_model::{Access, Origin, Redactor, Release};

const LONGEST_FETCH: Duration = Duration::from_secs(300);
const NETWORK_SETTINGS: [&str; 8] = [
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "NO_PROXY",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

/// A chart's folder or archive, in helm's home.
pub struct Fetched(pub(super) PathBuf);

pub async fn fetch(program: &Program, release: &Release) -> Result<Fetched, Problem> {
    let folder = program.home().join("chart");
    let fetch = async {
        fs::create_dir(&folder)?;
        match &release.chart.origin {
            Origin::Git { files, .. } => return Ok(write(files, &folder).map(|()| folder.clone())?),
            Origin::Repository { url, access } => {
                from_repository(program, release, url, access).await?
            }
            Origin::Registry {
                reference,
                plain_http,
                access,
            } => {
                let pull =
                    |version| from_registry(program, version, reference, *plain_http, access);
                let [written, other] = release.version.spellings();
                if let Err(error) = pull(written).await {
                    pull(other).await.or(Err(error))?;
                }
            }
        }
        let archive = fs::read_dir(&folder)?
            .next()
            .ok_or(Error::Interrupted("helm saved nothing".into()))?;
        Ok::<_, Error>(archive?.path())
    };
    // A server can quote the password that it was sent.
    let has_login = release
        .chart
        .origin
        .access()
        .is_some_and(|access| access.login.is_some());
    let redactor = if has_login {
        Redactor::strict()
    } else {
        Redactor::default()
    };
    let problem = |error: Error| {
        format!(
            "the chart cannot be fetched: {}",
            redactor.error(&error.to_string())
        )
    };
    fetch
        .await
        .map(Fetched)
        .map_err(|error| Problem::new(problem(error)))
}

fn write(files: &BTreeMap<String, Bytes>, folder: &Path) -> std::io::Result<()> {
    // A crafted commit can hold a name such as `..`.
    for (name, content) in files
        .iter()
        .filter(|(name, _)| name.split('/').all(|part| !["", ".."].contains(&part)))
    {
        let path = folder.join(name);
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        fs::write(path, content)?;
    }
    Ok(())
}

fn online(program: &Program) -> Run {
    program.run(LONGEST_FETCH).inherit(&NETWORK_SETTINGS)
}

fn ca_file(program: &Program, access: &Access) -> std::io::Result<Option<PathBuf>> {
    let path = program.home().join("ca.pem");
    access
        .ca
        .as_ref()
        .map(|pem| fs::write(&path, pem).map(|()| path))
        .transpose()
}

/// Only a repository in helm's config can have a password that is no argument.
async fn from_repository(
    program: &Program,
    release: &Release,
    url: &Url,
    access: &Access,
) -> Result<(), Error> {
    let (username, password) = access
        .login
        .as_ref()
        .map(|(a, b)| (a.expose_secret(), b.expose_secret()))
        .unzip();
    let ca = ca_file(program, access)?;
    let entry = json!({"name": "charts", "url": url, "username": username, "password": password, "caFile": ca});
    let config = zeroize::Zeroizing::new(json!({"repositories": [entry]}).to_string());
    let helm = || online(program).private("--repository-config", &config);
    let mut update = helm().args(["repo", "update"]);
    if program.version.minor().major < 4 {
        update = update.arg("--fail-on-repo-update-fail");
    }
    update.finish().await?;
    let chart = format!("charts/{}", release.chart.name);
    let version = release.version.to_string();
    helm()
        .args([
            "pull",
            &chart,
            "--version",
            &version,
            "--destination",
            "chart",
        ])
        .finish()
        .await
}

async fn from_registry(
    program: &Program,
    version: String,
    reference: &str,
    plain_http: bool,
    access: &Access,
) -> Result<(), Error> {
    let mut pull =
        online(program).args(["pull", &format!("oci://{reference}"), "--version", &version]);
    if let Some((username, password)) = &access.login {
        let auth = BASE64_STANDARD.encode(format!(
            "{}:{}",
            username.expose_secret(),
            password.expose_secret()
        ));
        let host = match reference.split('/').next().unwrap_or_default() {
            "docker.io" | "registry-1.docker.io" => "https://index.docker.io/v1/",
            host => host,
        };
        pull = pull.private(
            "--registry-config",
            &json!({"auths": {host: {"auth": auth}}}).to_string(),
        );
    }
    if let Some(path) = ca_file(program, access)? {
        pull = pull.arg("--ca-file").arg(path);
    }
    if plain_http {
        pull = pull.arg("--plain-http");
    }
    pull.args(["--destination", "chart"]).finish().await
}
