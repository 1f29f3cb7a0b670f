"""Models that follow a script, one for each framework. Whatever they answer comes from a sandbox."""


def for_inspect():
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    def answer(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat secret.txt"})
        output.usage = ModelUsage()  # Otherwise Inspect would download a tokenizer.
        return output

    return get_model("mockllm/model", custom_outputs=answer)


def for_deepagents():
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    calls = [
        ("write_file", {"file_path": "/home/user/product.sh", "content": "echo $((6 * 7)) >answer.txt"}),
        ("execute", {"command": "sh product.sh"}),
    ]
    steps = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    return Model(messages=iter([*steps, "Done."]))


def for_smolagents():
    from smolagents import ChatMessage, Model

    steps = iter(["squares = [n * n for n in range(1, 101)]", "final_answer(sum(squares))"])

    class Scripted(Model):
        def generate(self, *_, **__):
            return ChatMessage(role="assistant", content=f"<code>{next(steps)}</code>")

    return Scripted()


def for_agents():
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    def last_word(call):
        return [assistant_message(call.input[-1]["output"].split()[-1])]

    reading = function_call("exec_command", {"cmd": "cat secret.txt"}, call_id="read")
    return ScriptedModel([[reading], ModelStep.respond(last_word)])
