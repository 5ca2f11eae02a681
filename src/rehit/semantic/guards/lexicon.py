"""English word lists. Words are separated by spaces, and sets of words by `|` or a line break."""

import re


def _words(text: str) -> list[str]:
    return text.split()


def _sets(text: str) -> list[list[str]]:
    return [part.split() for part in re.split(r"[|\n]", text) if part.strip()]


# Dropped before anything is compared.
FILLERS = _words("""a an the please kindly pls hi hello hey thanks thank just really actually exactly basically
    simply quickly some any also very so well ok okay""")

# They frame a question without saying what it is about.
FUNCTION_WORDS = _words("""i me my mine myself we us our you your yours it its itself they them their he him his
    she her one someone somebody something anyone anything there here this that these those am is are was were
    be been being do does did done have has had having can could may might shall should will would need want
    like wish try get go going let able possible of in on at to from for with by about as than via
    per through during while within between among behind across around regarding using and or but if then because since
    though although whether whenever what which who whom whose when where why how many much up out still yet even ever
    now currently already too such""")

# Paraphrases add and drop these freely, but they do count in place of another word.
LIGHT_WORDS = _words("""tell explain describe show give know say ask help find provide share
    understand wonder wondering curious define definition mean meaning concept idea overview way method thing
    step process procedure question information info detail happen supposed exist available
    use make take put come keep look see work typically usually generally normally approximately roughly
    main key major primary basic core essential brief call refer consider offer kind type best""")

NEGATIONS = _words("not no never none nothing nobody nowhere neither nor without except excluding non unable")

# Rewritten before the text is split.
PHRASES = {
    "turn on": "enable", "switch on": "enable", "turn off": "disable", "switch off": "disable",
    "log in": "login", "sign in": "login", "log on": "login", "log into": "login", "sign into": "login",
    "log out": "logout", "sign out": "logout", "log off": "logout", "sign up": "register",
    "set up": "setup", "back up": "backup", "top up": "topup", "get rid of": "remove", "find out": "find",
    "figure out": "find", "work out": "calculate", "look up": "find", "come up with": "create",
    "take place": "occur", "money back": "refund", "send back": "return", "speed up": "accelerate",
    "how come": "why", "what makes": "why", "what causes": "why", "what caused": "why", "led to": "cause",
    "how many": "how-many", "how much": "how-many", "how long": "how-long", "how far": "how-far",
    "how old": "how-old", "how often": "how-often", "how frequently": "how-often", "into": "to", "onto": "to",
    "what time": "when", "stand for": "abbreviation",
    "stands for": "abbreviation", "short for": "abbreviation", "full form": "abbreviation",
    "a lot of": "many", "in order to": "to", "at least": "minimum", "at most": "maximum", "cannot": "can not",
    "can't": "can not", "won't": "will not", "cant": "can not", "wont": "will not", "dont": "do not",
    "doesnt": "does not", "didnt": "did not", "isnt": "is not", "wasnt": "was not", "hasnt": "has not",
    "havent": "have not", "whats": "what is", "or not": "", "no longer": "not", "get in touch": "contact",
    "e-mail": "email", "wi-fi": "wifi", "per cent": "percent", "next to": "beside", "walk me through": "explain",
}  # fmt: skip

IRREGULAR = _sets("""buy bought|sell sold|write wrote written|win won|lose lost|send sent|pay paid|make made
    take took taken|give gave given|get got gotten|go went gone|begin began begun|build built|find found
    break broke broken|choose chose chosen|eat ate eaten|fall fell fallen|fly flew flown|forget forgot forgotten
    freeze froze frozen|grow grew grown|hold held|keep kept|know knew known|lead led|run ran|say said|see saw seen
    speak spoke spoken|spend spent|steal stole stolen|teach taught|think thought|tell told|come came|sing sang sung
    withdraw withdrew withdrawn withdrawal|drive drove driven|catch caught|sink sank sunk|show shown|die died dying death
    child children|person people|man men|woman women|foot feet|tooth teeth|mouse mice|leaf leaves|knife knives
    use used using uses|mean meant|feed fed|drink drank|sleep slept|tie tying tied|bring brought""")

# What a question asks for. Two that ask for different kinds of thing are different questions.
KINDS = {
    "time": _words("when how-long how-old how-often date timeframe duration deadline"),
    "place": _words("where location site whereabouts"),
    "person": _words(
        "who whom whose author creator inventor founder writer painter issuer theorist composer"
    ),
    "reason": _words("why reason cause"),
    "amount": _words("how-many how-long how-far how-old how-often number amount distance"),
    "manner": _words("how"),  # only before a function word: "how do", not "how big"
}

NUMBER_WORDS = {
    word: str(value)
    for values, words in (
        (range(20), """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
            fifteen sixteen seventeen eighteen nineteen"""),
        (range(20, 100, 10), "twenty thirty forty fifty sixty seventy eighty ninety"),
        (range(1, 21), """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
            thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""),
        ((100, 10**3, 10**6, 10**9, 10**12, 12, 0.5), "hundred thousand million billion trillion dozen half"),
        ((2, 3, 4, 6, 7, 8, 9), "ii iii iv vi vii viii ix"),
    )
    for value, word in zip(values, words.split(), strict=True)
}  # fmt: skip
SOMETIMES_NUMBERS = _words("one first second half")  # "a new one", "wait a second"

OPERATORS = _sets("+ plus|- − minus|* × x multiplied|/ ÷ divided|^ squared|cubed|< ≤|> ≥|=")

UNITS = _sets("""kilogram kg kilo|gram g|milligram mg|pound lb lbs £ gbp sterling|ounce oz|tonne ton|litre liter l
    millilitre milliliter ml|gallon|pint|quart|cup|tablespoon tbsp|teaspoon tsp|kilometre kilometer km|metre meter
    centimetre centimeter cm|millimetre millimeter mm|mile|yard|foot ft|inch|acre|hectare|mph|kph km/h kmh|knot
    celsius centigrade °c|fahrenheit °f|kelvin|millisecond ms|sec seconds|minute min|hour hr hourly|day daily|week weekly
    month monthly|year yr yearly annual annually|decade|century|byte|kilobyte kb|megabyte mb|gigabyte gb|terabyte tb
    mbps|gbps|watt|kilowatt kw|kwh|volt|amp ampere|calorie kcal|joule|dollar usd $|euro eur €|yen jpy ¥|rupee inr ₹
    cent|percent percentage %|radian|psi""")

# A question that holds one of these differs from one that does not.
DATES = _words("""monday tuesday wednesday thursday friday saturday sunday weekend weekday january february march
    april june july august september october november december yesterday tomorrow tonight christmas easter""")
LANGUAGES_AND_FORMS = _words("""english french spanish german italian portuguese dutch swedish danish norwegian
    finnish polish czech russian ukrainian turkish greek arabic hebrew hindi bengali urdu chinese mandarin
    cantonese japanese korean vietnamese thai indonesian latin swahili python java javascript typescript ruby perl
    php rust kotlin scala haskell golang bash powershell sql json yaml xml csv html markdown latex bullet haiku
    sonnet limerick windows linux macos android ios iphone""")

# Words of one set exclude each other. A `/` joins words that mean the same there.
OPPOSITES = _sets("""on off|up down|in/inside/indoor out/outside/outdoor|before/prior after|above/over below/under
    more/most less/least/fewer/fewest|maximum/max minimum/min|next last/previous this/current|today yesterday tomorrow
    enable/activate disable/deactivate|login logout|open/opening close/closing/shut|start/begin/launch stop/end/finish/complete
    add/create/install/insert remove/delete/uninstall/drop/erase/cancel|increase/raise/boost/gain decrease/reduce/lower/lose/cut
    buy/purchase sell rent|send/sending receive|deposit withdraw|borrow lend|push pull|upload download|win/winner lose/loser
    import export|encrypt decrypt|encode decode|accept/approve/allow reject/decline/deny/block|arrive/arrival depart/departure
    join leave/quit|hire fire|show/display hide|read write|upgrade downgrade|credit debit|income/revenue expense|profit loss
    best worst|good/better bad/worse|big/bigger/biggest/large/larger/largest small/smaller/smallest|high/higher/highest/tallest low/lower/lowest
    long/longer/longest short/shorter/shortest|fast/faster/fastest/quickest slow/slower/slowest|hot/hottest/warm cold/coldest/cool
    old/older/oldest new/newer/newest/latest young/younger/youngest|early/earliest late/latest|cheap/cheapest expensive|easy/easiest hard/hardest/difficult
    rich/richest poor/poorest|strong/strength weak/weakness|light/lightest heavy/heaviest dark|wet dry|raw cooked|true false|left right
    north/northern south/southern east/eastern west/western|top bottom|front back/rear|ascending descending|positive negative|odd even
    advantage/benefit/pros disadvantage/drawback/cons/risk|similarity/similar difference/differ|cause effect/consequence|born/birth die
    safe dangerous/toxic|public private|domestic international|physical virtual|male/man/boy female/woman/girl|adult child/kid baby
    mother father|husband wife|son daughter|brother sister|buyer seller|landlord tenant|employer employee|client server|input output
    morning afternoon evening night|spring summer autumn winter|breakfast lunch dinner|sunrise sunset|success/succeed fail/failure
    uppercase lowercase|horizontal vertical|row column|width height depth|mean/average median|sum product|formal casual|happy sad|love hate
    red orange yellow green blue purple pink brown black white grey/gray|beginner advanced/expert|freeze/frozen melt/thaw boil|gross net""")

NEGATING_PREFIXES = _words("un dis non de in im il ir anti mis a")
OPPOSED_PREFIXES = _sets(
    "in im ex de out en|up down|over under|hyper hypo|pre post|micro macro|inter intra|max min"
)

# Function words that change the question when they are all that differs.
LONE_CONTRASTS = _sets("""is/are/am/do/does was/were/did will|and or|my/i/me/our/we your/you his/he/him her/she their/they
    to from by for|can/could/may should must|make take give get""")

SYNONYMS = _sets("""delete remove erase clear wipe drop discard|close delete terminate cancel|cancel stop end terminate quit
    change modify edit update alter amend adjust|change switch swap replace|convert turn transform change translate
    create generate build produce form|write draft compose create generate|start begin launch commence initiate|end finish complete
    buy purchase order|fix repair mend resolve solve troubleshoot correct|check verify confirm test determine detect
    calculate compute determine solve|choose pick select|undo revert reverse rollback|enable activate allow|disable deactivate|allow permit let
    display view print list output|list name enumerate|recommend suggest suggestion recommendation advice tip
    reset recover restore|restart reboot|install setup|configure setup set|connect link pair attach|merge combine join concatenate
    reduce lower decrease cut minimize shrink|increase raise boost|improve enhance boost better|prevent avoid stop
    store save preserve last|stay remain last|contact reach call|talk speak chat|book reserve reservation|rent hire|join register enroll
    receive obtain earn|send transfer|ship deliver delivery shipping arrive|track trace follow|return refund|renew extend
    learn study master|teach train|cook prepare bake|clean wash|kill terminate|run execute|sort order arrange|reverse invert flip
    read load open parse|search locate|iterate loop|summarize summary recap|compare comparison difference differ distinguish versus vs
    invent create develop devise|discover discovery|found establish|build construct construction|occur arise|require necessary must need
    eat consume|drink consume|treat cure treatment remedy relieve|hurt ache pain|harm damage|live inhabit reside|move relocate|travel trip journey visit
    plan itinerary schedule|vacation holiday|cost price fee charge pay|salary wage pay|money cash fund|bill invoice|shop store|accept take support
    big large huge|biggest largest greatest|small little tiny|tall high height|tallest highest|fast quick rapid speed|fastest quickest
    easy simple|easiest simplest|hard difficult|cheap inexpensive affordable|best top ideal optimal good great recommended|bad harmful unhealthy
    safe harmless fine|dangerous risky harmful toxic poisonous|right correct proper|wrong incorrect|sick ill illness disease|famous notable known popular
    important significant importance significance matter|common frequent typical usual|near nearby close|nearest closest|latest newest recent current
    whole entire full|different various|enough sufficient|maximum max limit|minimum min|average mean typical|lost missing misplace|broken damaged faulty
    benefit advantage pros upside perk|drawback disadvantage cons downside|effect impact consequence result outcome influence affect
    purpose function role goal aim job point|part component element ingredient|kind type sort category variety|example sample instance
    problem issue trouble error bug|symptom sign|rule regulation policy law|history background origin development|source origin|factor driver
    feature characteristic property trait|structure anatomy layout|principle fundamental|goods item product|period era|climate weather
    car vehicle automobile auto|bike bicycle|plane airplane aircraft|film movie|photo picture image photograph|song track|story tale|poem verse
    phone mobile cellphone smartphone|computer pc|tv television|fridge refrigerator|sofa couch|trash garbage rubbish|tap faucet|tyre tire|flat apartment
    house home|kid child|baby infant newborn|doctor physician|medicine medication drug|job career occupation|company business firm|boss manager
    worker employee staff|customer client|country nation|world earth globe global|sea ocean|mountain peak|city town|population inhabitant person
    folder directory|app application program software|site website webpage|email mail message|parcel package order|login access|dictionary dict
    exercise workout|farming agriculture|autumn fall|gift present|exam test|error exception|notification alert|subscription membership plan
    hour time|weigh weight heavy|boil boiling|recipe cook bake|substitute replace alternative replacement instead|paint painting artwork""")
