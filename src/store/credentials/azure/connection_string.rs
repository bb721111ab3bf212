//! Azure Storage's connection strings, such as `AccountName=lab;AccountKey=...`.

use url::{Host, Url};

use crate::store::credentials::files::value_in;

// What `UseDevelopmentStorage=true` stands for. Every emulator has this account, and its key is public.
const EMULATOR_ACCOUNT: &str = "devstoreaccount1";
const EMULATOR_KEY: &str = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";
const EMULATOR_ENDPOINT: &str = "http://127.0.0.1:10000/devstoreaccount1";

pub const PUBLIC_DOMAIN: &str = "core.windows.net";

pub struct ConnectionString {
    pub account: Option<String>,
    pub endpoint: Option<String>,
    pub key: Option<String>,
    pub signature: Option<String>,
}

impl ConnectionString {
    /// `None` if it holds nothing that is known.
    pub fn parse(text: &str) -> Option<Self> {
        // The files of `docker --env-file` keep the quotes that a shell would remove.
        let text = text.trim_matches(['"', '\'']);
        let field = |name: &str| value_in(text.split(';'), name).map(str::to_owned);
        if field("UseDevelopmentStorage").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Some(Self {
                account: Some(EMULATOR_ACCOUNT.into()),
                endpoint: Some(EMULATOR_ENDPOINT.into()),
                key: Some(EMULATOR_KEY.into()),
                signature: None,
            });
        }
        let endpoint = field("BlobEndpoint").or_else(|| {
            let scheme = field("DefaultEndpointsProtocol").unwrap_or_else(|| "https".into());
            let domain = field("EndpointSuffix").unwrap_or_else(|| PUBLIC_DOMAIN.into());
            Some(format!("{scheme}://{}.blob.{domain}", field("AccountName")?))
        });
        let parsed = Self {
            account: field("AccountName").or_else(|| account_of_endpoint(endpoint.as_deref()?)),
            endpoint,
            key: field("AccountKey"),
            signature: field("SharedAccessSignature"),
        };
        (parsed.endpoint.is_some() || parsed.key.is_some() || parsed.signature.is_some()).then_some(parsed)
    }
}

/// Azure has the account in its host's name, and an emulator has it in the path. A gateway may have it in neither.
pub fn account_of_endpoint(endpoint: &str) -> Option<String> {
    let url = Url::parse(endpoint).ok()?;
    if let Host::Domain(host) = url.host()? {
        let mut labels = host.split('.');
        let first = labels.next()?;
        if labels.any(|label| label == "blob" || label == "dfs") {
            return Some(first.trim_end_matches("-secondary").to_owned());
        }
    }
    let segment = url.path().trim_matches('/');
    let is_name = !segment.is_empty() && segment.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_name.then(|| segment.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place_of(text: &str) -> [String; 2] {
        let parsed = ConnectionString::parse(text).unwrap();
        [parsed.account, parsed.endpoint].map(Option::unwrap_or_default)
    }

    #[test]
    fn each_form_gives_its_account_and_endpoint() {
        assert_eq!(place_of("AccountName=lab;AccountKey=a2V5;"), ["lab", "https://lab.blob.core.windows.net"]);
        assert_eq!(
            place_of("\"accountname=lab; EndpointSuffix=core.chinacloudapi.cn\""),
            ["lab", "https://lab.blob.core.chinacloudapi.cn"]
        );
        assert_eq!(place_of("BlobEndpoint=https://lab.blob.core.windows.net/;SharedAccessSignature=sig=1")[0], "lab");
        assert_eq!(place_of("BlobEndpoint=https://files.example.com;SharedAccessSignature=sig=1")[0], "");
        assert_eq!(place_of("UseDevelopmentStorage=true"), [EMULATOR_ACCOUNT, EMULATOR_ENDPOINT]);
        assert!(ConnectionString::parse("a2V5==").is_none());
    }
}
