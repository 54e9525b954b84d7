//! Notifications: chat, ntfy, a plain webhook, and a forge's commit statuses.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Connector, Fault, Protocol, Tls, Transport};
use kedge_model::Trust;

const TIMEOUT: Duration = Duration::from_secs(15);
/// GitHub refuses a longer one.
const LONGEST_DESCRIPTION: usize = 140;
/// How GitLab refuses `pending` for a commit that is pending.
const ALREADY_PENDING: &str = "Cannot transition status via :enqueue from :pending";

/// A chat's URL is its password, so no error quotes it.
pub struct Hook {
    transport: Arc<dyn Transport>,
    url: SecretString,
    token: Option<SecretString>,
}

#[derive(Default)]
pub struct Payload {
    path: String,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    forge: Option<Forge>,
}

pub struct Undelivered {
    pub reason: String,
    /// Sending it again would not help.
    pub is_final: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Forge {
    GitHub,
    GitLab,
    Gitea,
    Forgejo,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommitState {
    Pending,
    Success,
    Failure,
    /// A newer commit came before this one had a result.
    Overtaken,
}

impl Hook {
    pub fn new(
        connector: &dyn Connector,
        url: SecretString,
        token: Option<SecretString>,
        trust: Trust,
    ) -> Result<Self, Fault> {
        // A server with a private CA is the site's own.
        let protocol = match trust {
            Trust::SystemRoots => Protocol::for_public_url(url.expose_secret()),
            _ => Protocol::Http,
        };
        Ok(Self {
            transport: connector.open(
                protocol,
                &Tls {
                    trust,
                    identity: None,
                },
            )?,
            url,
            token,
        })
    }

    pub async fn post(
        &self,
        Payload {
            path,
            headers,
            body,
            forge,
        }: &Payload,
    ) -> Result<(), Undelivered> {
        let request = Request::post(format!("{}{path}", self.url.expose_secret()));
        let mut request = request.header(USER_AGENT, concat!("kedge/", env!("CARGO_PKG_VERSION")));
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose_secret()));
        }
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, value)
        });
        let request = request.body(body.clone()).map_err(|error| Undelivered {
            reason: error.to_string(),
            is_final: true,
        })?;
        let response = self.transport.exchange(request, TIMEOUT).await;
        let response = response.map_err(|fault| Undelivered {
            reason: fault.to_string(),
            is_final: false,
        })?;
        let status = response.status();
        let is_gitlab = *forge == Some(Forge::GitLab);
        if status.is_success()
            || is_gitlab && String::from_utf8_lossy(response.body()).contains(ALREADY_PENDING)
        {
            return Ok(());
        }
        let is_transient = match status {
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => true,
            // Another status of that commit is being written.
            StatusCode::CONFLICT => is_gitlab,
            _ => status.is_server_error(),
        };
        // The reply's own text may quote the URL or the token.
        let reason = match likely_cause(status, forge.is_some()) {
            Some(cause) => format!("HTTP {status}; {cause}"),
            None => format!("HTTP {status}"),
        };
        Err(Undelivered {
            reason,
            is_final: !is_transient,
        })
    }
}

fn likely_cause(status: StatusCode, is_forge: bool) -> Option<&'static str> {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            Some("check that `tokenFile` holds a valid token that may write there")
        }
        StatusCode::NOT_FOUND if is_forge => {
            Some("check `api` and `repository`, and that the token's user may see the repository")
        }
        StatusCode::NOT_FOUND => Some("check the URL"),
        _ if status.is_redirection() => Some("kedge follows no redirect, so give the final URL"),
        _ => None,
    }
}

impl Payload {
    pub fn json(value: &Value) -> Self {
        let headers = vec![(CONTENT_TYPE.as_str(), "application/json".into())];
        Self {
            headers,
            body: value.to_string().into(),
            ..Self::default()
        }
    }

    /// In a code block no chat formats, links or mentions anything, so the text must be unable to end the block.
    pub fn slack(title: &str, text: &str) -> Self {
        let text = text
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('`', "'");
        Self::json(&json!({"text": format!("{title}\n```\n{text}\n```")}))
    }

    pub fn ntfy(title: &str, text: &str, is_urgent: bool) -> Self {
        let headers = vec![
            (CONTENT_TYPE.as_str(), "text/plain; charset=utf-8".into()),
            ("title", title.into()),
            (
                "priority",
                if is_urgent { "high" } else { "default" }.into(),
            ),
        ];
        Self {
            headers,
            body: text.to_owned().into(),
            ..Self::default()
        }
    }
}

impl Forge {
    /// The API's URL and the repository's name, from the origin and the path of its web page.
    pub fn locate(self, origin: &str, path: &str) -> (String, String) {
        // Only GitLab has groups within groups. Elsewhere, what comes before the owner is the
        // folder that the forge is served under.
        match path.rmatch_indices('/').nth(1) {
            Some((slash, _)) if self != Self::GitLab => (
                self.api(&format!("{origin}/{}", &path[..slash])),
                path[slash + 1..].to_owned(),
            ),
            _ => (self.api(origin), path.to_owned()),
        }
    }

    fn api(self, origin: &str) -> String {
        match self {
            Self::GitHub if origin == "https://github.com" => "https://api.github.com".into(),
            Self::GitHub => format!("{origin}/api/v3"),
            Self::GitLab => format!("{origin}/api/v4"),
            Self::Gitea | Self::Forgejo => format!("{origin}/api/v1"),
        }
    }

    pub fn status(
        self,
        repository: &str,
        commit: &str,
        name: &str,
        state: CommitState,
        description: &str,
    ) -> Payload {
        let state = match state {
            CommitState::Pending => "pending",
            CommitState::Success => "success",
            CommitState::Failure if self == Self::GitLab => "failed",
            CommitState::Failure => "failure",
            CommitState::Overtaken if self == Self::GitLab => "canceled",
            CommitState::Overtaken => "error",
        };
        let project = match self {
            Self::GitLab => format!(
                "projects/{}",
                utf8_percent_encode(repository, NON_ALPHANUMERIC)
            ),
            _ => format!("repos/{repository}"),
        };
        let description: String = description.chars().take(LONGEST_DESCRIPTION).collect();
        let payload =
            Payload::json(&json!({"state": state, "context": name, "description": description}));
        Payload {
            path: format!("/{project}/statuses/{commit}"),
            forge: Some(self),
            ..payload
        }
    }
}
