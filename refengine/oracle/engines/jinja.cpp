// Answers `apply_template` with upstream's Jinja engine. jinja.py compiles and runs this.

#include <iostream>
#include <string>

#include "jinja/parser.h"
#include "jinja/runtime.h"
#include "json.h"

// As in llama-server, `tools` and `add_generation_prompt` are undefined unless they are wanted.
static common_json variables_of(const common_json & request) {
    common_json variables = request.at("arguments");
    for (const char * name : {"messages", "bos_token", "eos_token"}) {
        variables[name] = request.at(name);
    }
    if (!request.at("tools").empty()) {
        variables["tools"] = request.at("tools");
    }
    if (request.at("add_generation_prompt").get<bool>()) {
        variables["add_generation_prompt"] = true;
    }
    return variables;
}

static std::string rendered(const common_json & request) {
    const auto lexed = jinja::lexer().tokenize(request.at("template").get<std::string>());
    const auto program = jinja::parse_from_tokens(lexed);
    jinja::context context(lexed.source);
    jinja::global_from_json(context, variables_of(request), true);
    const auto output = jinja::runtime(context).execute(program);
    return jinja::runtime::gather_string_parts(output)->as_string().str();
}

static std::string reply_to(const common_json & request) {
    if (request.at("op").get<std::string>() == "hello") {
        return R"({"protocol": 1, "name": "jinja", "text": ["apply_template"]})";
    }
    auto reply = common_json::parse("{}");
    try {
        reply["text"] = rendered(request);
        return reply.dump();  // which throws if the template has cut a character in two
    } catch (const std::exception & error) {
        // The message of raise_exception comes last, after this mark and an excerpt of the source.
        const std::string said = error.what(), mark = "Jinja Exception: ";
        reply = common_json::parse("{}");
        const auto at = said.rfind(mark);
        if (at == std::string::npos) {
            reply["error"] = said.substr(said.rfind('\n') + 1);
        } else {
            reply["raised"] = said.substr(at + mark.size());
        }
    }
    return reply.dump();
}

int main() {
    for (std::string line; std::getline(std::cin, line);) {
        std::cout << reply_to(common_json::parse(line)) << std::endl;
    }
}
