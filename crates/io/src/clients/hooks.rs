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
}

impl Hook {
    pub fn new(
        connector: &dyn Connector,
        url: SecretString,
        token: Option<SecretString>,
        trust: Trust,
    ) -> Result<Self, Fault> {
        Ok(Self {
            transport: connector.open(
                Protocol::Http,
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
        let status = response
            .map_err(|fault| Undelivered {
                reason: fault.to_string(),
                is_final: false,
            })?
            .status();
        let is_transient = status.is_server_error()
            || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        if !status.is_success() {
            return Err(Undelivered {
                reason: format!("HTTP {status}"),
                is_final: !is_transient,
            });
        }
        Ok(())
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
    /// `origin` is where its web pages are.
    pub fn api(self, origin: &str) -> String {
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
            ..payload
        }
    }
}
