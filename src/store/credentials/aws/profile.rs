//! The selected profile of the AWS config and credentials files.

use std::error::Error;

use aws_config::profile::{ProfileFileLoadError, ProfileSet};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_runtime::env_config::property::PropertiesKey;
use aws_types::os_shim_internal::{Env, Fs};

use crate::runtime::Pool;
use crate::store::credentials::files::{read_text, value_in};
use crate::store::credentials::source::CredentialSource;

/// The files as they were when they were read. For given variables they are empty.
pub struct Profile {
    pub name: String,
    pub files: EnvConfigFiles,
    sections: Result<ProfileSet, ProfileFileLoadError>,
}

impl Profile {
    /// The SDK could read the files itself, but it takes no byte order mark.
    pub async fn read(source: &CredentialSource) -> Self {
        let mut files = EnvConfigFiles::builder();
        for (kind, variable, default) in [
            (EnvConfigFileKind::Config, "AWS_CONFIG_FILE", ".aws/config"),
            (EnvConfigFileKind::Credentials, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        ] {
            let path = source.path_in(variable).or_else(|| source.path_in_home(default));
            let text = match path {
                Some(path) => Pool::Store.run(|io| read_text(io, &path)).await.unwrap_or_default(),
                None => String::new(),
            };
            files = files.with_contents(kind, text);
        }
        let files = files.build();
        let name = source.profile().map(str::to_owned).or_else(|| source.variable("AWS_PROFILE"));
        let name = name.unwrap_or_else(|| "default".to_owned());
        let sections = aws_config::profile::load(&Fs::real(), &Env::real(), &files, Some(name.clone().into())).await;
        Self { name, files, sections }
    }

    /// Why the files cannot be parsed. It gives a line's number, and quotes nothing.
    pub fn syntax_error(&self) -> Option<String> {
        let error = self.sections.as_ref().err()?.source()?.to_string();
        let place = error.trim_start_matches("error parsing").split_whitespace().collect::<Vec<_>>().join(" ");
        Some(format!("the AWS config or credentials file has an error {place}"))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.sections.as_ref().ok()?.get(key).filter(|value| !value.is_empty())
    }

    /// From the lines that are indented below `s3 =`.
    pub fn s3_setting(&self, key: &str) -> Option<&str> {
        value_in(self.get("s3")?.lines(), key)
    }

    /// That of S3 in the `[services]` section that the profile names.
    pub fn s3_endpoint(&self) -> Option<&str> {
        let section = PropertiesKey::builder().section_key("services").section_name(self.get("services")?);
        let key = section.property_name("s3").sub_property_name("endpoint_url").build().ok()?;
        let endpoint = self.sections.as_ref().ok()?.other_sections().get(&key)?;
        Some(endpoint.as_str()).filter(|endpoint| !endpoint.is_empty())
    }

    /// What to do if its login is refused.
    pub fn remedy(&self) -> String {
        let name = &self.name;
        if self.get("role_arn").is_some() {
            format!("check that the source of the profile {name:?} is logged in and may assume its role")
        } else if self.get("sso_session").or(self.get("sso_start_url")).is_some() {
            format!("run `aws sso login --profile {name}`")
        } else if self.get("login_session").is_some() {
            format!("run `aws login --profile {name}`")
        } else {
            format!("check the profile {name:?}")
        }
    }
}
