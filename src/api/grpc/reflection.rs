//! `grpc.reflection.v1.ServerReflection`, which also serves as `v1alpha`.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::{DescriptorProto, FileDescriptorProto, FileDescriptorSet};

use super::status::{Code, Status};
use super::{Call, service_names};
use crate::proto::DESCRIPTORS;
use crate::proto::reflection::server_reflection_request::MessageRequest;
use crate::proto::reflection::server_reflection_response::MessageResponse;
use crate::proto::reflection::{
    ErrorResponse, ExtensionNumberResponse, FileDescriptorResponse, ListServiceResponse,
    ServerReflectionRequest, ServerReflectionResponse, ServiceResponse,
};
use crate::runtime;

static FILES: LazyLock<Vec<FileDescriptorProto>> = LazyLock::new(|| {
    FileDescriptorSet::decode(DESCRIPTORS).expect("the build has encoded them").file
});

/// The file that defines each full name.
static SYMBOLS: LazyLock<HashMap<String, &FileDescriptorProto>> = LazyLock::new(|| {
    FILES.iter().flat_map(|file| symbols(file).into_iter().map(move |name| (name, file))).collect()
});

pub(super) async fn serve(call: &Call) -> Result<(), Status> {
    loop {
        let request: Option<ServerReflectionRequest> = tokio::select! {
            biased;
            () = call.context.draining() => return Err(Status::shutting_down()),
            request = call.requests.next() => request?,
        };
        let Some(request) = request else { return Ok(()) };
        let answer = request.message_request.as_ref().and_then(answer).unwrap_or_else(|| {
            MessageResponse::ErrorResponse(ErrorResponse {
                error_code: Code::NotFound as i32,
                error_message: "there is no such file, symbol or extension".to_owned(),
            })
        });
        let response = ServerReflectionResponse {
            valid_host: request.host.clone(),
            original_request: Some(request),
            message_response: Some(answer),
        };
        call.responses.send(&response).await?;
        runtime::yield_now().await;
    }
}

fn answer(request: &MessageRequest) -> Option<MessageResponse> {
    match request {
        MessageRequest::FileByFilename(name) => file_named(name).map(with_imports),
        MessageRequest::FileContainingSymbol(name) => SYMBOLS.get(name).copied().map(with_imports),
        MessageRequest::FileContainingExtension(_) => None,
        MessageRequest::AllExtensionNumbersOfType(name) => SYMBOLS.contains_key(name).then(|| {
            MessageResponse::AllExtensionNumbersResponse(ExtensionNumberResponse {
                base_type_name: name.clone(),
                extension_number: Vec::new(),
            })
        }),
        MessageRequest::ListServices(_) => {
            let names = service_names().into_iter();
            let service = names.map(|name| ServiceResponse { name: name.to_owned() }).collect();
            Some(MessageResponse::ListServicesResponse(ListServiceResponse { service }))
        }
    }
}

fn file_named(name: &str) -> Option<&'static FileDescriptorProto> {
    FILES.iter().find(|file| file.name() == name)
}

fn with_imports(file: &FileDescriptorProto) -> MessageResponse {
    let (mut files, mut encoded) = (vec![file], Vec::new());
    while let Some(&file) = files.get(encoded.len()) {
        encoded.push(file.encode_to_vec().into());
        for import in file.dependency.iter().filter_map(|name| file_named(name)) {
            if !files.iter().any(|file| file.name == import.name) {
                files.push(import);
            }
        }
    }
    MessageResponse::FileDescriptorResponse(FileDescriptorResponse {
        file_descriptor_proto: encoded,
    })
}

fn symbols(file: &FileDescriptorProto) -> Vec<String> {
    let package = file.package();
    let mut names: Vec<_> = file.enum_type.iter().map(|it| join(package, it.name())).collect();
    for service in &file.service {
        let name = join(package, service.name());
        names.extend(service.method.iter().map(|method| join(&name, method.name())));
        names.push(name);
    }
    file.message_type.iter().for_each(|message| add_message(&mut names, package, message));
    names
}

fn add_message(names: &mut Vec<String>, scope: &str, message: &DescriptorProto) {
    let name = join(scope, message.name());
    names.extend(message.field.iter().map(|field| join(&name, field.name())));
    names.extend(message.enum_type.iter().map(|it| join(&name, it.name())));
    message.nested_type.iter().for_each(|nested| add_message(names, &name, nested));
    names.push(name);
}

fn join(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.to_owned() } else { format!("{scope}.{name}") }
}
