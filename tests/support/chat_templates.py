"""Small chat templates, each with a trait of a published one."""

# Writes any role, and knows nothing of tools. SmolLM2's is like this.
NO_TOOLS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"

# Skips the roles that it does not know, and earlier reasoning, as Qwen's do.
KNOWN_ROLES = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role in ('system', 'user') %}<{{ m.role }}>{{ m.content }}"
    "{% elif m.role == 'tool' %}<user><tool_response>{{ m.content }}</tool_response>"
    "{% elif m.role == 'assistant' %}<assistant>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endif %}{% endfor %}"
)

# Keeps only the last system message, as DeepSeek-R1-Distill's does.
LAST_SYSTEM = (
    "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}"
    "{% for m in messages if m.role != 'system' %}"
    "{{ '<|' + m.role | title + '|>' + m.content }}{% endfor %}"
)

# As Mistral Nemo's: the system message is written only if a user's message ends the conversation,
# ids have nine characters, roles must alternate, and the text beside a call is dropped.
SYSTEM_AT_THE_END = (
    "{% set turns = messages | rejectattr('role', 'in', ['system', 'tool']) "
    "| rejectattr('tool_calls') | map(attribute='role') | join %}"
    "{% if 'assistantassistant' in turns %}{{ raise_exception('alternate') }}{% endif %}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}"
    "{% endif %}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }}:{{ m.content }}"
    "{% elif m.role == 'assistant' %}{{ m.content }}{% endif %}{% endfor %}"
)

# As Llama 3.1's: one call a turn, and the text beside it is dropped.
ONE_CALL = (
    "{# <|start_header_id|> ipython #}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% else %}{{ m.content }}{% endif %}"
    "{% endfor %}"
)

_NAMES = "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"

# As Granite 3's: it shows tools and results, but not calls.
RESULTS_ONLY = "{# <|start_of_role|> <|tool_call|> #}" + _NAMES + NO_TOOLS

# As Phi-4-mini's: the tools are a text in the system message.
TOOLS_IN_SYSTEM = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}"
)

# As OLMo 3 Think's: the same under another key, and it skips results.
FUNCTIONS_IN_SYSTEM = (
    "{# <function_calls> environment #}"
    "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}"
    "{% if m.functions %}<functions>{{ m.functions }}{% endif %}{% endfor %}"
)

# As Gemma 4's: the text beside a call comes after it.
TEXT_AFTER_CALLS = (
    '{# <|"|> #}' + _NAMES + "{% for m in messages %}"
    "{% for c in m.tool_calls %}<|tool_call>{{ c.function.arguments.a }}"
    "{{ c.function.arguments | reject('==', 'a') | join }}{% endfor %}{{ m.content }}{% endfor %}"
)

# As GLM's: the arguments must be a mapping.
ARGUMENT_TAGS = (
    _NAMES + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function.name }}{% for pair in c.function.arguments.items() %}"
    "<arg_key>{{ pair | join('=') }}{% endfor %}{% endfor %}{% endfor %}"
)

# As Qwen3.5's: it iterates over the arguments, writes a value that is no container as Python
# does, and opens the reasoning.
XML_PARAMETERS = _NAMES + (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, v in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}{% endfor %}{{ '<think>\n' if add_generation_prompt }}"
)

# As DeepSeek-V3.1's: it shows no tools, and the arguments must be text.
JOINED_ARGUMENTS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tool_calls %}"
    "<\uff5ctool▁calls▁begin\uff5c>{% endif %}"
    "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    "{% endfor %}"
)

# As gpt-oss's. It shows only a leading system message and a message's first call, and names a
# result after the latest call. Beside a call it takes `thinking` or text, until an answer follows.
HARMONY = (
    "<|start|>system<|message|>{{ reasoning_effort }}{% for t in tools or [] %}"
    "{{ t.function.name + ':' + t.function.description }}"
    "{% for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum %}"
    "{{ '=' + p.default }}{% endfor %}{% endfor %}<|end|>"
    "{% set latest = namespace() %}{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('not both') if m.content and m.thinking }}"
    "{% set later = messages[loop.index:] | rejectattr('tool_calls') | map(attribute='role') %}"
    "{% if (m.content or m.thinking) and 'assistant' not in later %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}{% set f = m.tool_calls[0].function %}{% set latest.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>{{ latest.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role in ('user', 'assistant') or loop.first and m.role in ('system', 'developer') %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
)

ALL = [NO_TOOLS, KNOWN_ROLES, LAST_SYSTEM, SYSTEM_AT_THE_END, ONE_CALL]
