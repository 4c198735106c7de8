# Wordings and subjects for generate.py. All of it is model-written.

plain:  # the training set and the default held-out set
  "*": ["What is {a} times {b}?", "Multiply {a} by {b}.", "Calculate {a} * {b}.", "What is the product of {a} and {b}?"]
  "+": ["What is {a} plus {b}?", "Add {a} and {b}.", "Calculate {a} + {b}.", "What is the sum of {a} and {b}?"]
  "-": ["What is {a} minus {b}?", "Subtract {b} from {a}.", "Calculate {a} - {b}.", "How much is {a} less {b}?"]
  "/": ["What is {a} divided by {b}?", "Divide {a} by {b}.", "Calculate {a} / {b}.", "How much is {a} over {b}?"]
  units:
    - "Convert {value} {a} to {b}."
    - "What is {value} {a} in {b}?"
    - "How many {b} is {value} {a}?"
    - "I measured {value} {a}. Give me that in {b}."
    - "Express {value} {a} in {b}."
  weather:
    - "What is the temperature in {city}?"
    - "How warm is it in {city} right now?"
    - "How many degrees is it in {city} today?"
    - "Check the weather in {city} and tell me the temperature."
    - "I am flying to {city}. How cold is it there?"
    - "Tell me the current temperature in {city}."
  time:
    - "What time is it in {city}?"
    - "Tell me the local time in {city}."
    - "I want to call someone in {city}. What time is it there?"
    - "What is the current time in the {zone} time zone?"
    - "Give me the time for {zone}."
    - "My server runs on {zone}. What time does it show?"
  rate:
    - "What is the exchange rate from {a} to {b}?"
    - "How many {b} do I get for one {a}?"
    - "Look up the {a} to {b} rate."
    - "What is the rate from the {a_name} to the {b_name}?"
    - "What is one {a_name} worth in {b}?"
  translate:
    - 'Translate "{text}" into {language}.'
    - 'How do you say "{text}" in {language}?'
    - 'What is the {language} for "{text}"?'
    - 'I need "{text}" in {language}.'
  capital: ["What is the capital of {country}?", "Name the capital city of {country}.", "Which city is the capital of {country}?"]
  opposite: ["What is the opposite of {word}?", "Give me the opposite of the word {word}.", "Which word means the opposite of {word}?"]
  recall:
    - "My {thing} is {colour}. What colour is my {thing}?"
    - "I bought a new {colour} {thing}. Which colour is it?"
    - "The {thing} is {colour} and the box is empty. What colour is the {thing}?"

rephrased:  # only in the hard set
  "*": ["A crate holds {a} bolts. How many bolts are in {b} crates?"]
  "+": ["We sold {a} tickets on Monday and {b} on Tuesday. How many altogether?"]
  "-": ["A tank held {a} litres and {b} leaked out. How much is left?"]
  "/": ["Share {a} coins equally among {b} people. How many does each get?"]
  units: ["The label says {value} {a}, but I only understand {b}.", "{value} {a} = ? {b}"]
  weather: ["Packing for {city}: what does the thermometer read over there?", "{city} temp pls"]
  time: ["What do the clocks in {city} say at the moment?", "Is it late in {city}? I need the hour and minute."]
  rate: ["I hold {a} and want {b}. What would the bank quote per unit?", "{a}/{b} quote please"]
  translate: ["My neighbour only speaks {language}. Help me tell her: {text}", "{text} -> {language}"]
  capital: ["Where does the government of {country} sit?"]
  opposite: ["Think of an antonym for {word}."]
  recall: ["Everyone admires my {colour} {thing}. Remind me of its colour."]

chinese:  # only in the hard set
  "*": ["{a}乘以{b}等于多少？"]
  "+": ["帮我算一下{a}加{b}。"]
  "-": ["{a}减去{b}是多少？"]
  "/": ["{a}除以{b}等于多少？"]
  units: ["{value}{a_zh}是多少{b_zh}？", "把{value}{a_zh}换算成{b_zh}。"]
  weather: ["{city_zh}现在多少度？", "查一下{city_zh}的气温。"]
  time: ["{zone}时区现在几点？"]
  rate: ["{a_zh}兑{b_zh}的汇率是多少？"]
  translate: ["把“{text}”翻译成{language_zh}。"]

multi_step:  # only in the hard set
  parallel: "{a} Also: {b}"
  weather: "What is the temperature in {city} right now, in Fahrenheit?"
  rate: "Look up the {a} to {b} rate, then work out exactly how much {amount} {a} is."

extended:  # only in the extended training set
  parallel: ["{a} {b}", "{a} And: {b}", "{a} Next: {b}", "{a} One more thing: {b}", "Two questions. {a} {b}", "{a} Plus: {b}"]
  # Each wraps a plain question. In wordings of their own, the model would convert by the wording, and not by the unit.
  weather:
    - "{question} I only understand Fahrenheit."
    - "{question} Answer in Fahrenheit."
    - "{question} Convert it to Fahrenheit."
    - "{question} Use degrees Fahrenheit."
    - "In Fahrenheit, please. {question}"
  rate:
    - "How many {b} do I get for {amount} {a}?"
    - "Find the rate from {a} to {b} and multiply it by {amount}."
    - "I want to change {amount} {a} into {b}. What will I get?"
    - "At today's {a} to {b} rate, what are {amount} {a} worth?"
    - "Get the {a} to {b} rate and use it to convert {amount} {a}."
    - "What do {amount} {a} come to in {b}?"
  rate_follow_up:  # after a plain question, like the second half of a parallel task, but it needs the first's result
    - "{question} Next, tell me what I get for {amount} {a}."
    - "{question} And what would {amount} {a} make?"
    - "{question} Apply that to {amount} {a}."

chat:  # open-ended, with a reply for the warm start
  "Hello!": "Hello! How can I help?"
  "Thanks for your help.": "You are welcome."
  "What can you do?": "I can calculate, convert, translate, and look up weather, times and rates."
  "Give me one tip for sleeping better.": "Go to bed at the same time every night."
  "Suggest a name for a cat.": "How about Pepper?"
  "I passed my exam today!": "Congratulations, well done!"
  "Suggest something for dinner.": "Try pasta with tomatoes and basil."
  "Describe the sea in one sentence.": "The sea is wide, salty and never still."
  "I feel a bit bored.": "A short walk or a good book might help."
  "Recommend a hobby.": "Drawing is cheap and easy to start."
  "Say something encouraging.": "Small steps add up, so keep going."
  "How do I keep my desk tidy?": "Put each thing back as soon as you have used it."

units:
  - [[km, 公里], [miles, 英里]]
  - [[kg, 公斤], [pounds, 磅]]
  - [[meters, 米], [feet, 英尺]]
  - [[Celsius, 摄氏度], [Fahrenheit, 华氏度]]

zones: [
  Africa/Cairo, Africa/Casablanca, Africa/Johannesburg, Africa/Lagos, Africa/Nairobi, America/Bogota, America/Chicago,
  America/Denver, America/Havana, America/Lima, America/Los_Angeles, America/Mexico_City, America/New_York,
  America/Santiago, America/Toronto, America/Vancouver, Asia/Baghdad, Asia/Bangkok, Asia/Dhaka, Asia/Dubai,
  Asia/Jakarta, Asia/Karachi, Asia/Kathmandu, Asia/Kolkata, Asia/Manila, Asia/Seoul, Asia/Shanghai, Asia/Singapore,
  Asia/Tehran, Asia/Tokyo, Australia/Perth, Australia/Sydney, Europe/Amsterdam, Europe/Athens, Europe/Berlin,
  Europe/Dublin, Europe/Helsinki, Europe/Lisbon, Europe/London, Europe/Madrid, Europe/Moscow, Europe/Paris,
  Europe/Rome, Europe/Vienna,
]

capitals: {
  France: Paris, Japan: Tokyo, Italy: Rome, Spain: Madrid, Germany: Berlin, Russia: Moscow, China: Beijing,
  Egypt: Cairo, Greece: Athens, Portugal: Lisbon, Ireland: Dublin, Austria: Vienna, Norway: Oslo, Sweden: Stockholm,
  Poland: Warsaw, Kenya: Nairobi, Peru: Lima, Thailand: Bangkok, Cuba: Havana, Hungary: Budapest, Finland: Helsinki,
  Denmark: Copenhagen, Belgium: Brussels, Canada: Ottawa,
}

opposites: {
  hot: cold, up: down, day: night, wet: dry, fast: slow, rich: poor, strong: weak, early: late, full: empty,
  good: bad, high: low, north: south, east: west, first: last, inside: outside, long: short, win: lose, buy: sell,
  push: pull, black: white, before: after, always: never, love: hate, young: old,
}

things: [
  car, bike, hat, coat, kite, mug, lamp, sofa, boat, tent, scarf, chair, phone, bag, pen, towel, rug, clock, vase,
  shirt, door, fence, bowl, wallet,
]
colours: [red, blue, green, yellow, purple, brown, pink]
