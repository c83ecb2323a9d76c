//! HTTP requests to the hub, with its token, redirects and retries.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressFinish};
use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings::{OFFICIAL_ENDPOINT, Settings};
use super::{Failure, Result};

const MAX_REDIRECTS: usize = 10;
const RETRIES: u32 = 4;
/// It doubles with each retry, unless the server says how long to wait.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// A server that asks for a longer wait is not asked again.
const MAX_WAIT: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A mirror may fetch a large file before it answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// A transfer is restarted this often, from where it is, so that one that has stalled cannot hang.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);

pub type Response = ureq::http::Response<Body>;

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            // We follow redirects ourselves: the hub describes a file in the headers of one.
            .max_redirects(0)
            .http_status_as_error(false)
            // There are few requests, and a connection that the server has closed would fail the next.
            .max_idle_connections(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_recv_body(Some(TRANSFER_TIMEOUT));
        Self { agent: config.build().into(), settings }
    }

    /// The answer to a HEAD request, at the end of the redirects or where `is_enough` first holds.
    pub fn head(&self, url: &str, is_enough: impl FnMut(&Response) -> bool) -> Result<Response> {
        self.follow(Method::HEAD, url, None, is_enough)
    }

    /// Asks for the bytes from `start` on, and before `end` if there is one. A server may send the whole file instead.
    ///
    /// With the answer comes the place in the file of its first byte.
    pub fn get(&self, url: &str, start: u64, end: Option<u64>) -> Result<(Response, u64)> {
        let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        let range = (start > 0 || end.is_some()).then(|| format!("bytes={start}-{last}"));
        let response = self.follow(Method::GET, url, range.as_deref(), |_| false)?;
        let start = if response.status() == 206 { start } else { 0 };
        Ok((response, start))
    }

    /// `bar` if progress is shown, or else one that draws nothing. It leaves no line behind.
    pub fn progress(&self, bar: ProgressBar) -> ProgressBar {
        if self.settings.shows_progress { bar } else { ProgressBar::hidden() }
            .with_finish(ProgressFinish::AndClear)
    }

    fn follow(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut url: Uri = url.parse()?;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_with_retries(&method, &url, range)?;
            let status = response.status();
            if status.is_client_error() || status.is_server_error() {
                return Err(ureq::Error::StatusCode(status.as_u16()).into());
            }
            if is_enough(&response) || !status.is_redirection() {
                return Ok(response);
            }
            url = join(&url, header(&response, "location").ok_or("a redirect has no location")?).parse()?;
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    fn send_with_retries(&self, method: &Method, url: &Uri, range: Option<&str>) -> Result<Response> {
        for retry in 0..RETRIES {
            let asked_wait = match self.send(method, url, range) {
                Ok(response) if is_busy(response.status().as_u16()) => retry_after(&response),
                Err(ureq::Error::Io(error))
                    if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof) =>
                {
                    None
                }
                result => return Ok(result?),
            };
            let wait = asked_wait.unwrap_or(FIRST_WAIT * 2u32.pow(retry));
            if wait > MAX_WAIT {
                return Err(
                    format!("the server is busy, and asks to try again in {} s", wait.as_secs()).into()
                );
            }
            let notice = self.progress(ProgressBar::new_spinner());
            notice.set_message(format!("the server is busy; trying again in {wait:.0?}"));
            thread::sleep(wait);
        }
        Ok(self.send(method, url, range)?)
    }

    fn send(&self, method: &Method, url: &Uri, range: Option<&str>) -> Result<Response, ureq::Error> {
        // Sizes and hashes are those of the file as it is stored.
        let mut request = Request::builder().method(method).uri(url).header("Accept-Encoding", "identity");
        if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", range);
        }
        self.agent.run(request.body(())?)
    }

    /// The token is for the hub alone, and not for the storage that it redirects to.
    fn is_hub(&self, url: &Uri) -> bool {
        let is_same_origin = |hub: Uri| hub.scheme() == url.scheme() && hub.authority() == url.authority();
        [&self.settings.endpoint, OFFICIAL_ENDPOINT].iter().any(|hub| hub.parse().is_ok_and(is_same_origin))
    }
}

/// Whether a later request might get another answer than this status.
pub fn is_busy(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}

/// The HTTP status that `error` stands for, if it does.
pub fn status_of(error: &Failure) -> Option<u16> {
    if let Some(&ureq::Error::StatusCode(status)) = error.downcast_ref() { Some(status) } else { None }
}

/// Refuses a `response` whose bytes are not those from `start` on.
pub fn check_range(response: &Response, start: u64) -> Result {
    match header(response, "content-range") {
        Some(range) if !range.starts_with(&format!("bytes {start}-")) => {
            Err(format!("{range} came, instead of those from {start} on").into())
        }
        _ => Ok(()),
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `Retry-After` is a number of seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = header(response, "retry-after")?;
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// The URL that a redirect from `base` to `location` means.
fn join(base: &Uri, location: &str) -> String {
    let (scheme, host) =
        (base.scheme_str().unwrap_or_default(), base.authority().map_or("", |own| own.as_str()));
    if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{host}{location}")
    } else if location.parse::<Uri>().is_ok_and(|url| url.scheme().is_some()) {
        location.into()
    } else {
        let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
        format!("{scheme}://{host}{folder}/{location}")
    }
}
