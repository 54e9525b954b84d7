//! Asks for what no flag gave, or without a terminal takes the default.

use std::path::PathBuf;

use kedge_base::problem::Problem;

/// Of wrong answers in a row, which a closed terminal gives without end.
const MOST_TRIES: usize = 5;

pub struct Prompts {
    pub is_interactive: bool,
}

impl Prompts {
    pub fn ask<T>(
        &self,
        given: Option<String>,
        flag: &str,
        question: &str,
        default: Option<&str>,
        read: impl Fn(&str) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        if given.is_some() || !self.is_interactive {
            let missing = Problem::new(format!("{flag} is needed"))
                .hint("give it, or run `kedge init` in a terminal");
            let named = |problem: Problem| Problem {
                message: format!("{flag}: {}", problem.message),
                ..problem
            };
            return read(given.as_deref().or(default).ok_or(missing)?).map_err(named);
        }
        let offer = default
            .filter(|it| !it.is_empty())
            .map_or(String::new(), |it| format!(" [{it}]"));
        let answer = self.retry(|| {
            eprint!("{question}{offer}: ");
            let Some(Ok(typed)) = std::io::stdin().lines().next() else {
                return Ok(None);
            };
            let typed = Some(typed.trim())
                .filter(|typed| !typed.is_empty())
                .or(default);
            read(typed.ok_or_else(|| Problem::new("this has no default"))?).map(Some)
        });
        answer?.ok_or_else(|| Problem::new("the input has ended, and nothing was written"))
    }

    /// A person gets to try again.
    pub fn retry<T>(&self, attempt: impl Fn() -> Result<T, Problem>) -> Result<T, Problem> {
        for _ in 1..if self.is_interactive { MOST_TRIES } else { 1 } {
            match attempt() {
                Err(problem) => {
                    eprintln!("  {}", crate::report::escape_control(&problem.to_string()))
                }
                answer => return answer,
            }
        }
        attempt()
    }
}

/// As a shell would have taken it.
pub fn typed_path(typed: &str) -> PathBuf {
    let bare = typed.trim_matches(['\'', '"']);
    bare.strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| bare.into(), |(rest, home)| home.join(rest))
}
